#import "floats.typ": *

#let (ten, hundred) = ("CIFAR-10", "CIFAR-100 subset").map(name => name + ", frozen ResNet-50")
#let (emotions, irony) = ("GoEmotions", "TweetEval").map(name => name + ", frozen BERT")
#let sets(..keys) = rows("sets", ..keys)
#let sam(..keys) = rows("sam", ..keys)
#let images(table, ..keys) = table(ten, ..keys) + table(hundred, ..keys)
#let having(found, word) = found.filter(it => it.score_verdict.text == word)
#let counted(found, word) = spelt(having(found, word).len())
#let every(found, word, ..names) = found != () and found.all(it => names.pos().all(name => it.at(name).text == word))
#let sgd(task, setting) = row("sam", task, setting, "SGD")
#let untuned = sets().filter(it => it.setting.text == "untuned")
#let recipe(it) = rows("recipes", it.name.text, it.optimizer.text).first()

We ran #given(sets().map(it => it.name.text).dedup() == (ten, hundred, emotions, irony))[all four tasks], with a head on a frozen ResNet-50 for the images and on a frozen BERT for the texts.
Of CIFAR-100 we have a subset. Of TweetEval we take irony, whose test set is so small that six seeds leave many differences open.

== The lowest loss is often as good as the best score, but not always <sets>

This question has an answer only if the runs go on past their best score.
In a run that is cut short, the lowest losses and the best scores are both the last checkpoints, and the two sets agree whatever the optimizer does.
Our untuned runs do go on (#see("training")): #given(untuned.all(it => it.overlap.value < 0.5))[SetA and SetB share under half of their checkpoints].
On images the tuned runs settle, and their sets share #span(images(sets, "tuned"), "overlap"), so they are a weaker test.

#show-saved("answers")

On both image tasks, the two sets' test scores are #given(every(images(sets), "equivalent", "score_verdict"))[equivalent under every optimizer, tuned or not] (#see("answers"), #see("sets")), as the paper says.
Equivalent is not equal: untuned on CIFAR-10, SetB #given(sets(ten, "untuned").all(it => it.score.side == "positive"))[leads under every optimizer], by #span(sets(ten, "untuned"), "score").
On GoEmotions the lowest loss costs more.
Untuned, SetB #given(every(sets(emotions, "untuned"), "SetB higher", "score_verdict"))[scores higher under all eight optimizers], by #span(sets(emotions, "untuned"), "score") in macro-F1.
But only #spelt(sets(emotions, "untuned").filter(it => it.score.low > value("margin")).len()) of those intervals lie wholly beyond the margin, and our rule needs them all to reject the claim, so it is #verdict("Models of lowest", "GoEmotions, untuned", "undecided") there.
The lead is gone #given(sets(emotions, "tuned").all(it => (it.score_verdict.text == "equivalent") == (recipe(it).weight_decay.value > 0)))[wherever tuning chose a recipe with weight decay].
On irony, #given(having(sets(irony), "SetB higher") == ())[SetB is never shown to be higher]: of the #sets(irony).len() comparisons, #counted(sets(irony), "equivalent") show equivalence, #counted(sets(irony), "SetA higher") favour SetA, and the rest are undecided.
SetB's leads come from training on. Had every run stopped at two fifths of its steps, #given(value("early-lead") < value("margin"))[none would have passed #n("early-lead")] (#see("stopping")).

Further frozen networks, untuned, #given(verdict-on("SetA scores as well", "CIFAR-100") == "holds" and verdict-on("SetA scores as well", "TweetEval") == "undecided")[give the same verdicts on CIFAR-100 and on irony] (#see("claims")): ResNet-18, ResNet-34 and a wide ResNet-50 for the images, and DistilBERT and RoBERTa for the texts.
On CIFAR-10 the claim is #given(verdict-on("SetA scores as well", "CIFAR-10,") == "undecided")[undecided].
#let further = rows("claims").find(it => it.claim.text.starts-with("SetA scores as well") and it.setting.text.starts-with("GoEmotions")).ours.text
On GoEmotions, those two #given(further.starts-with("“SetB higher”") and further.split(";").first().matches(regex("\\d+")).map(it => it.text).dedup().len() == 1)[repeat SetB's lead under every optimizer].
The paper also reports that its two sets have the same training loss, and our untuned ones do not.
SetB's is #given(untuned.all(it => it.train_loss.low > 1))[higher on every task and under every optimizer], by factors of #span(untuned, "train_loss").

== SAM shows little gain over plain SGD <sam>

#let plain-sgd = sam().filter(it => it.optimizer.text == "SGD")
#let behind = having(sam(emotions, "tuned"), "worse")
#let hopping(rule) = sam().filter(it => it.optimizer.text.ends-with(rule)).map(it => it.mean.value)

To match SAM is an achievement only where SAM gains something, so plain SGD is our control.
With half the gradients, it is equivalent to SAM in #counted(plain-sgd, "equivalent") of the #spelt(plain-sgd.len()) pairs of task and setting, and #given(having(plain-sgd, "worse") == ())[worse in none] (#see("answers"), #see("sam")).
On both image tasks, #given(every(images(sam), "equivalent", "score_verdict", "equal_score_verdict"))[every optimizer is equivalent to SAM, tuned or not, and at equal gradients too].
Tuning raised SGD's accuracy from #sgd(ten, "untuned").mean.text to #sgd(ten, "tuned").mean.text on CIFAR-10, and from #sgd(hundred, "untuned").mean.text to #sgd(hundred, "tuned").mean.text on CIFAR-100.
That is #given((ten, hundred).all(task => sam(task).all(it => calc.abs(it.score.value) < sgd(task, "tuned").mean.value - sgd(task, "untuned").mean.value)))[more than any optimizer differs from SAM].

Only #given(having(sam(), "worse") == behind and behind != ())[on GoEmotions, after tuning,] is any SetB judged worse than SAM's: those of #spelt(behind.len()) of the six noisy and hopping optimizers.
At equal gradients, tuned SGD #given(sgd(emotions, "tuned").equal_score_verdict.text == "better")[beats SAM] there, by #short(sgd(emotions, "tuned").equal_score.text).
Either result may come from the coarseness of #n("trials") trials, of which none beat the untuned recipe for #spelt(behind.filter(it => recipe(it).trial.value == 0).len()) of those optimizers.
On irony, after tuning, #given(every(sam(irony, "tuned"), "undecided", "score_verdict", "equal_score_verdict"))[every difference in SetB is undecided].

The Metropolis rule #given(hopping("MpBH").zip(hopping("-BH")).all(((a, b)) => calc.abs(a - b) < 0.001))[moved no mean score of plain hopping by as much as 0.001], so those pairs count as one result each.
Most of this agrees with the paper, whose abstract counts plain SGD among the methods on a par with SAM.
It does not show that SAM is of no use to a whole network.
