#import "floats.typ": *

#let control = row("rate", "Printed", "Control")
#let augmented = row("unfinished", "Printed", "Augmentation")
#let targets = rows("targets")
#let plain-sets = row("sets", "CIFAR-10", "SGD")

#pad(x: 9%, y: 0.6em)[
  #set text(size: 9.8pt)
  *Abstract.* One study reports that networks which train faster generalise better, and proposes flatness as the reason.
  Another reports that the models of lowest training loss score as well as the best, and that noise and basin hopping match sharpness-aware minimisation (SAM) at half its cost.
  We reanalyse the numbers that both print, and train networks of our own.
  In the first study, faster networks are flatter because a higher learning rate makes them both.
  At a fixed rate that link #given(control.both_tau_within.side == "negative")[reverses] in the control group, while speed #given(control.speed_tau_within.side == "positive")[still predicts] generalisation.
  We recover the unstated recipe of the study's MLPs, #given(targets.all(it => it.met.value))[reproduce] that group at full size, and show that a much smaller version of it gives other answers.
  For the second study we train MLPs until they fit their data.
  On CIFAR-10 the checkpoints of lowest loss then score #given(plain-sets.score.side == "positive")[worse] than the best ones, and #given(rows("sam", "CIFAR-10").all(it => it.score_verdict.text == "worse"))[noise and hopping score below SAM].
  Its Metropolis rule, as printed, #given(value("perturbed-rejections") == 0)[rejects nothing], and #given(value("impossible") > 0)[some] of its p-values cannot come from the means beside them.
]

= Introduction

A network has many ways to fit its training data, and only some of them predict new data well.
Two ideas about which ones are popular, because both can be checked without a test set.
One is that a network generalises if its minimum is _flat_, so that a small change to the weights does little harm.
The other is that it generalises if it was easy to optimise: if its training loss fell fast, or fell far.
We examine two empirical studies of these ideas.

#cite(<jiang2021>, form: "prose") train #rows("overview", "Printed").map(it => it.runs.value).sum() networks on CIFAR-10, in six groups.
They find that those which train faster have a smaller gap between training and test accuracy, and propose that flatness causes both.
With data augmentation they find no link, and so conclude that the hypothesis may hold only under conditions.
They print the measurements of every network, which lets a reader ask questions that they did not.

#cite(<inan2024>, form: "prose") compare optimizers by populations of models, where most work reports one model for each.
On test functions, and on four tasks in vision and language, they set SGD against variants that add noise, against basin hopping, and against SAM, which seeks flat minima.
They find no significant difference between the models of lowest training loss and those of best test score, and report that the noisy and hopping optimizers match SAM with half its gradients.

If true, both would change practice: one could pick a model by its training loss alone, and do without SAM.
We test #n("claims") of their claims, by the papers' own numbers where those suffice, and by our own runs. These are the main findings.

#finding[“Faster is flatter” is the learning rate's doing.][In the first paper's printed control group, faster networks are flatter (Kendall's τ = #short(positive(control.both_tau))), but at a fixed rate they are sharper (#short(negative(control.both_tau_within))). Speed still predicts the gap there (#short(positive(control.speed_tau_within))).]
#finding[What that paper leaves out can be recovered, for its MLPs.][On all of CIFAR-10, our #targets.at(0).n.text held-out networks differ from print by #targets.at(0).value.text points of accuracy on average.]
#finding[A small version of that study misleads.][With the same recipe on 1,000 images, faster MLPs at a fixed rate are flatter (τ = #short(positive(row("ladder", "1,000 images").both_tau_within))). Our convolutional control on 600 images reverses the link between speed and the gap (#short(negative(row("small", "Control", "600 images").speed_tau))).]
#finding[Its null result under augmentation rests on unfinished runs.][#augmented.unfinished.text of those printed networks had not fitted their data. Speed still predicts their test error (τ = #short(positive(augmented.test_tau))).]
#finding[Better optimisation did not generalise better.][For our MLP on all of CIFAR-10, SGD's checkpoints of lowest loss score #short(positive(plain-sets.score)) below its best ones in accuracy, and #given(rows("sam", "CIFAR-10").all(it => it.score.side == "negative"))[noise and hopping all fall short of SAM]. The second paper's larger networks were not run.]

Every number in this paper is computed from saved results by a notebook that a reader can run.
A sentence that states a result also checks it, so the paper does not build if the two disagree.

= Related work

*Flatness.* #cite(<hochreiter1997>, form: "prose") argued that a flat minimum takes few bits to describe, and should therefore generalise.
#cite(<keskar2017>, form: "prose") tied the poor generalisation of large batches to sharp minima, and SAM @foret2021 turned the idea into an optimizer.
Against this, #cite(<dinh2017>, form: "prose") showed that rescaling a network's layers can make it arbitrarily sharp without changing what it computes.
Measures that ignore such scales followed @kwon2021, and #cite(<zhang2021>, form: "prose") found that whether flatness predicts generalisation depends on the optimizer.

*Sharpness and the learning rate.* Our first finding is closest to that of #cite(<andriushchenko2023>, form: "prose").
With scale-invariant measures, and with transformers and convolutional networks far larger than those here, they find that sharpness follows settings such as the learning rate more than it follows generalisation, and that sharper minima sometimes generalise better.
We find the same in the rows of a paper that argued for flatness, with another measure, and add that the rate also accounts for the link between flatness and speed.
#cite(<cohen2021>, form: "prose") give a reason to expect it: under full-batch gradient descent, the largest curvature of the loss settles near two over the rate.

*Predicting generalisation.* #cite(<jiang2020>, form: "prose") compared many measures over a large grid of networks, and found those based on sharpness among the best.
They warned that a correlation over a whole grid can come from one setting that moves both quantities, and #cite(<dziugaite2020>, form: "prose") showed that a measure which does well on average can fail when a single setting changes.
Holding the rate fixed, as we do, follows their advice.
The sum of training losses was proposed by #cite(<lyle2020>, form: "prose"), who relate it to the marginal likelihood, and #cite(<ru2021>, form: "prose") use it to rank architectures early in training.
