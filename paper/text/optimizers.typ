#import "floats.typ": *

= Results: optimizers as populations <optimizers>

#let span(found, name) = {
  let sorted = found.sorted(key: it => it.at(name).value)
  (sorted.first(), sorted.last()).map(it => short(it.at(name).text)).dedup().join(" to ")
}
#let (cifar, irony) = ("CIFAR-10", "TweetEval")

== The lowest loss is not the best score <sets>

This question has an answer only if the runs go on past their best score.
In a run that is cut short, the lowest losses and the best scores are both the last checkpoints, and the two sets agree whatever the optimizer does.
Our runs peak early and then fit their training data (#see("race")), so that #given(rows("sets").all(it => it.overlap.value == 0))[SetA and SetB share no checkpoint].

#show-saved("race")

On CIFAR-10, SetB is more accurate than SetA #given(rows("sets", cifar).len() == 8 and rows("sets", cifar).all(it => it.score_verdict.text == "SetB higher"))[under all eight optimizers], by #span(rows("sets", cifar), "score") (#see("answers"), #see("sets")).
On irony the difference is #span(rows("sets", irony), "score"), and #given(rows("sets", irony).all(it => it.score_verdict.text == "undecided"))[our six seeds show neither a difference nor equivalence].
The paper also reports that its two sets have the same training loss.
Ours #given(rows("sets").all(it => it.train_loss.low > value("ratio")))[differ under every optimizer on both tasks], by factors of #span(rows("sets"), "train_loss").
Equal losses are what one would see if the best scores came at the end of training.
That may well be so for a ResNet-50 with augmentation, and the claim would then be about that training curve, and not about the optimizers.

== Where SAM gains, noise and hopping do not <sam>

To match SAM is an achievement only where SAM gains something, so plain SGD is our control.
On CIFAR-10 it does gain: at equal steps, SGD's SetB differs from SAM's by #negative(row("sam", cifar, "SGD").score).
The six noisy and hopping optimizers, with #span(rows("sam", cifar).slice(1), "gradients") of SAM's gradients, #given(rows("sam", cifar).all(it => it.score_verdict.text == "worse"))[are all worse than SAM] too, by #span(rows("sam", cifar).slice(1), "score") (#see("answers"), #see("sam")).
They #given(rows("sam", cifar).all(it => it.equal_score_verdict.text == "worse"))[remain so] when SAM is given only as many gradients as they have, because its best checkpoints come early.
On irony, #given(rows("sam", irony).slice(1).filter(it => it.score_verdict.text == "equivalent").len() >= 4)[most of them are equivalent to SAM], as the paper says.
But #given(row("sam", irony, "SGD").score_verdict.text == "equivalent")[so is plain SGD], and there is no gain to match.

#show-saved("answers")

== What noise does, and what flatness does <doses>

#let noise(task) = rows("doses", task).filter(it => it.optimizer.text != "SAM")
#let sam = row("doses", cifar, "SAM", rows("doses", cifar, "SAM").find(it => it.chosen.value).strength.text)
#let flattest = row("forced", cifar, "SAM", sam.strength.text)

A noisy optimizer can resemble SGD simply because its noise is too weak to matter.
Our doses rule that out: #given((cifar, irony).all(task => ("NiG", "NiM", "SAM", "SGLD").all(name => rows("doses", task, name).last().score.side == "negative")))[each perturbation is raised until the score falls] (#see("response"), #see("doses")).
On the way there, #given(noise(cifar).all(it => it.effect.text != "helps"))[no dose of noise helps] on CIFAR-10, whereas SAM gains #positive(sam.score) at its best dose.
So tuning picks noise that is nearly harmless, and that is why the noisy optimizers follow SGD in the race.
On irony, #spelt(rows("doses", irony).filter(it => it.effect.text == "helps").len()) of #rows("doses", irony).len() doses helps: #given(rows("doses", irony).filter(it => it.effect.text == "helps").map(it => it.strength) == (rows("doses", irony, "NiG").first().strength,))[the weakest NiG]. With eight families of tests at 5%, chance could give that.

#show-saved("response")

The doses also let us intervene on flatness, which the first paper only observes.
A network that has learnt less looks flatter, so we compare each dose with its plain twin where both first reach the same training loss (#see("forced")).
Of #n("doses-arrived") doses that get there, #n("doses-flatter") are flatter than their twins.
If flatness made training fast, these should take fewer steps. Instead #given(value("flatter-faster") == 0)[none does], and #spelt(value("flatter-slower")) take more.
The gap is smaller in #spelt(value("flatter-smaller")) of them, and larger in #spelt(value("flatter-larger")).
SAM's tuned dose on CIFAR-10, for one, multiplies sharpness by #flattest.relative_sharpness.text and the number of steps by #flattest.epochs_run.text, and changes the gap by #flattest.gen_gap.text.
Noise also inflates the weights, and by a measure that ignores their scale #given(rows("forced").filter(it => it.adaptive_sharpness.high < 1 / value("ratio")).map(it => it.optimizer.text).dedup() == ("SAM",))[only SAM] flattens the network by more than the margin.
These optimizers change more than flatness, so this does not show that flatness slows training. It does show that a network can be made flatter without becoming faster.

== Six functions, and the Metropolis rule as printed <functions>

On functions of two variables the question is who finds a global minimum.
A noisy optimizer stops wherever its last kick left it, so we classify each of #n("starts") end-points by its basin, after a noiseless descent, and tune every strength on other starts.
Gradient descent misses on #spelt(value("functions-gd-misses")) of the six functions.
Basin hopping does better on #given(value("hopping-gains") == value("functions-gd-misses"))[all of those], and noise or SAM on #spelt(value("noise-gains")) (#see("global")).

#show-saved("global")

The paper's Algorithms 10 and 11 perturb a point, descend from there, and accept the result by comparing it with the _perturbed_ point.
A descent ends no higher than it began, so the comparison is passed before the temperature is consulted.
Run as printed on Rastrigin's function, the rule rejects #given(value("perturbed-rejections") == 0)[none] of #n("perturbed-hops") hops, and is plain basin hopping under another name.
Compared with the point from before the hop, as is usual, it rejects #n("incumbent-rejections") of #n("incumbent-hops"), and #given(rows("metropolis", "the point before the hop").all(it => it.found.value > 0.99))[almost always] finds the global minimum, which the printed rule reaches in #span(rows("metropolis", "the perturbed point, as printed"), "found") of the starts (#see("metropolis")).
We use the usual rule everywhere else. The authors' code may do so too.

== What the p-values can bear <p-values>

The paper tests fifty checkpoints against fifty, as if they were independent.
Checkpoints of one run share its history, and in simulation such a test finds differences between identical optimizers far more often than its level allows (#see("p-plot")).
Our runs show the same without any model of the noise.
When we set half of an optimizer's seeds against the other half, the test on checkpoints reports a difference in #span(rows("splits"), "p_mann_whitney") of the splits, depending on the task. The test on runs does so in #given(rows("splits").all(it => it.p.value < 0.1))[under a tenth] (#see("splits")).

#show-saved("p-plot")

A test so eager should seldom report no difference, which makes the printed p-values a puzzle.
For #n("cells") of them the supplement also prints both sets' means and deviations.
Normal populations with those moments would give $p < 0.05$ in #n("implied-rejections") cases. The printed values do so in #n("printed-rejections"), and only #spelt(value("both-reject")) cases are in both lists.
The two rank the cases #given(cell("p-agreement").side == "undecided")[no more alike than chance would], at $tau$ = #n("p-agreement").
#given(value("impossible") > 0)[In #spelt(value("impossible")) cases] no two sets of fifty with the printed moments, of any shape, could give the printed value.
And in #n("set-b-lower") cases SetB, which is chosen for its score, has a lower mean score than SetA.
We cannot tell whether the means or the p-values are at fault. They cannot all describe the same sets.
