from morl_lib.optimizer.judge import Judge
from morl_lib.rewards import guards, language, lengths, overlap, structured

KINDS: dict[str, str]
bertscore = language.BERTScore
bleu = overlap.BLEU
chrf = overlap.ChrF
classifier = language.classifier
exact = overlap.Exact
fields = structured.Fields
fluency = language.Fluency
json = structured.ValidJSON
judge = Judge
label_probability = language.LabelProbability
length = lengths.Length
not_copied = guards.NotCopied
not_echoed = guards.NotEchoed
prompt_length = lengths.PromptLength
