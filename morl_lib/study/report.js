// A prompt is held as JSON, since HTML would change its line ends.
for (const button of document.querySelectorAll("button[data-text]")) {
  const label = button.textContent;
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(JSON.parse(button.dataset.text));
      button.textContent = "Copied";
    } catch {
      button.textContent = "The browser refused";
    }
    setTimeout(() => (button.textContent = label), 1500);
  };
}

const cues = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.classList.toggle("wider", target.scrollWidth > target.clientWidth + 1);
  }
});
for (const box of document.querySelectorAll(".scroll")) cues.observe(box);
