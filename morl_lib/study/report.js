// A prompt is held as JSON, since HTML would change its line ends.
for (const button of document.querySelectorAll("button[data-text]")) {
  const label = button.textContent;
  button.onclick = async () => {
    await navigator.clipboard.writeText(JSON.parse(button.dataset.text));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  };
}

const cues = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.classList.toggle("wider", target.scrollWidth > target.clientWidth + 1);
  }
});
for (const box of document.querySelectorAll(".scroll")) cues.observe(box);
