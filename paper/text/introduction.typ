#import "floats.typ": *

#let (equal, frozen) = ("Printed", "Frozen").map(source => row("rate", source, "Control"))
#let link(name, source, group) = row("links", name, source, group)
#let targets = rows("targets")
#let on-images = ("CIFAR-10", "CIFAR-100 subset").map(task => ("untuned", "tuned").map(each => task + ", " + each)).flatten()
#let on-text = ("GoEmotions", "TweetEval").map(task => ("untuned", "tuned").map(each => task + ", " + each)).flatten()
#let emotions = rows("sets", "GoEmotions, frozen BERT", "untuned")
#let flatter = rows("strengths").filter(it => it.relative_sharpness_verdict.text == "flatter")
#let plain-sgd = rows("sam").filter(it => it.optimizer.text == "SGD")

#pad(x: 9%, y: 0.6em)[
  #set text(size: 9.8pt)
  *Abstract.* One study reports that networks which train faster generalise better, and proposes flatness as the reason.
  Another reports that the models of lowest training loss score as well as the best, and that plain, noisy and basin-hopping optimizers match sharpness-aware minimisation (SAM) at half its cost.
  We reanalyse the numbers that both print, and train networks of our own.
  In the first study, faster networks #given(verdict-on("Control: faster runs have", "print") == "holds")[do generalise better], but its measure of flatness #given(verdict-on("Control: flatness may", "print") == "fails")[does not account for it].
  Speed and flatness go together because the learning rate moves both: with the rate and the size held fixed, #given(rows("links", "Speed and sharpness", "Printed").all(it => it.fixed.side == "undecided"))[no printed group shows a link between them].
  Our own residual heads on a frozen ResNet-18 #given(verdict-on("Control: faster runs have", "Frozen") == "holds" and ("Control", "ResNet").all(group => verdict-on(group + ": flatness may", "Frozen") == "fails"))[give the same two answers, with batch normalisation and without].
  We recover the unstated recipe of the study's MLPs, and #given(targets.all(it => it.met.value))[reproduce] that group at full size.
  For the second study we train heads on frozen networks, for its four tasks, and tune every optimizer alike.
  On images #given(on-images.all(each => ("Models of lowest", "Plain SGD, noise").all(claim => verdict-on(claim, each) == "holds")))[both of its claims hold], though SAM #given(plain-sgd.all(it => it.score_verdict.text != "worse"))[has little gain over plain SGD] for the others to match. On text #given(on-text.all(each => verdict-on("Models of lowest", each) == "undecided"))[the first is undecided], and on one task, untuned, the lowest loss #given(emotions.all(it => it.score_verdict.text == "SetB higher"))[scores below the best].
  Heads that SAM or noise forces to be flatter #given(("trains", "has").all(verb => verdict-on("A network that is forced to be flatter " + verb, "CIFAR-10,") == "fails"))[train no faster and have no smaller gaps].
  The second study's Metropolis rule, as printed, #given(value("perturbed-rejections") == 0)[rejects nothing], and #given(value("impossible") > 0)[some] of its p-values cannot come from the means beside them.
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
They find no significant difference between the models of lowest training loss and those of best test score, and report that plain SGD and the noisy and hopping optimizers match SAM with half its gradients.

If true, both would change practice: one could pick a model by its training loss alone, and do without SAM.
We test their claims by the papers' own numbers where those suffice, and by our own runs.
Each finding below rests on a verdict in #see("claims"). Kendall's τ and Spearman's ρ are 1 if two quantities rank the networks alike, and 0 if they are unrelated.

#finding(..("print", "Frozen").map(on => ("Control: faster runs have", on, "holds")), ..("print", "Frozen").map(on => ("Control: flatness may", on, "fails")))[Faster networks generalise better, but the first paper's sharpness does not explain it.][In its printed control group, speed predicts the gap over the grid (ρ = #short(positive(equal.speed_rho))), and still does among equally flat networks (#short(positive(equal.speed_partial_rho))). Our heads on a frozen ResNet-18 agree, on all of CIFAR-10 (#short(positive(frozen.speed_rho)) and #short(positive(frozen.speed_partial_rho))). With rate and size fixed, the link is #verdict("Control, with rate and size fixed: the link", "print", "undecided") in both#given(verdict-on("Control, with rate and size fixed: the link", "Frozen") == "undecided")[.]]
#finding(..("print", "Frozen").map(on => ("Control: the rate predicts", on, "holds")))[The learning rate predicts flatness better than speed does.][In the printed control, sharpness follows the rate at τ = #short(negative(equal.rate_tau)), and speed at #short(positive(link("Speed and sharpness", "Printed", "Control").grid)). For our frozen heads those are #frozen.rate_tau.text and #short(positive(link("Speed and sharpness", "Frozen", "Control").grid)).]
#finding(("Augmentation: training on", "Frozen", "holds"))[A cap on epochs can distort the link between speed and gap.][For augmented heads on a frozen ResNet-18, τ over the grid is #short(rows("continued", "Augmentation, frozen").first().grid_tau.text) at the first paper's cap, and #short(rows("continued", "Augmentation, frozen").last().grid_tau.text) when the same runs train on. The rise is shown, though #given(rows("continued", "Augmentation, frozen").all(it => it.grid_tau.side == "undecided"))[neither value is shown to differ from zero].]
#finding(("MLPs reach", "Full size", "holds"), ("MLP, with rate and size fixed: faster", "Full size", "holds"), ("MLP, with rate and size fixed: faster", "print", "holds"))[That paper's MLPs can be rebuilt.][On all of CIFAR-10, our #targets.at(0).n.text held-out networks differ from print by #targets.at(0).value.text points of accuracy on average. In ours and in theirs, faster MLPs have lower test error even with rate and size fixed.]
#finding(..("1,000", "7,000", "Frozen").map(on => ("MLP, with rate and size fixed: flatter", on, "holds")))[Among MLPs, flatter ones often do have smaller gaps.][With rate and size fixed, that holds on 1,000 and on 7,000 CIFAR-10 images, and for heads on a frozen ResNet-18. For whole MLPs on all 50,000 images it is #given(verdict-on("MLP, with rate and size fixed: flatter", "Full size") != "holds")[not shown].]
#finding(..on-images.map(on => ("Models of lowest", on, "holds")), ..on-images.map(on => ("Plain SGD, noise", on, "holds")))[On images, the lowest loss scores as well as the best checkpoint, and plain SGD matches SAM.][For heads on a frozen ResNet-50, on CIFAR-10 and a subset of CIFAR-100, both hold to within #n("margin") in accuracy, tuned or not. Noise and basin hopping match SAM too. On text, with a frozen BERT, the first is #given(on-text.all(each => verdict-on("Models of lowest", each) == "undecided"))[undecided]: untuned on GoEmotions, the best checkpoints lead by #span(emotions, "score") in macro-F1.]
#finding(..("CIFAR-10", "GoEmotions", "TweetEval").map(task => ("SetA and SetB have the same", task + ", untuned", "fails")))[The checkpoints that score best can have a much higher training loss.][For untuned heads on frozen networks, the checkpoints of best validation score have #span(rows("sets", "CIFAR-10, frozen ResNet-50", "untuned"), "train_loss") times the lowest training loss on CIFAR-10, #span(rows("sets", "TweetEval, frozen BERT", "untuned"), "train_loss") times on TweetEval's irony, and #given(emotions.all(it => calc.round(it.train_loss.value, digits: 1) < 2))[only] #span(emotions, "train_loss") times on GoEmotions.]
#finding(..("trains", "has").map(verb => ("A network that is forced to be flatter " + verb, "CIFAR-10,", "fails")))[Forcing a network to be flatter neither speeds it up nor shrinks its gap.][For heads on a frozen ResNet-50, on CIFAR-10, the #spelt(flatter.len()) strengths of SAM or of noise that give flatter networks need #span(flatter, "epochs_run") times the steps of plain SGD to reach the same loss.]
#finding(("The temperature", "Its pseudocode", "fails"), ("The printed p-values", "print", "fails"))[Parts of the second paper cannot be right as printed.][Its Metropolis rule rejects none of #n("perturbed-hops") hops on Rastrigin's function, and #n("impossible") of #n("cells") p-values cannot come from the means beside them.]

Every number in this paper is computed from saved results by a notebook that a reader can run.
A sentence that states a result also checks it, so the paper does not build if the two disagree.

= Related work

*Flatness.* #cite(<hochreiter1997>, form: "prose") argued that a flat minimum takes few bits to describe, and should therefore generalise.
#cite(<keskar2017>, form: "prose") tied the poor generalisation of large batches to sharp minima, and SAM @foret2021 turned the idea into an optimizer.
Against this, #cite(<dinh2017>, form: "prose") showed that rescaling a network's layers can make it arbitrarily sharp without changing what it computes.
Measures that ignore such scales followed @kwon2021, and #cite(<zhang2021>, form: "prose") found that whether flatness predicts generalisation depends on the optimizer.

*Sharpness and the learning rate.* #cite(<andriushchenko2023>, form: "prose") find, in networks far larger than those here, that sharpness follows settings such as the learning rate more than it follows generalisation.
#cite(<kaur2023>, form: "prose") find that a higher rate lowers the largest curvature of the loss without always helping generalisation, and #cite(<cohen2021>, form: "prose") give a reason: under full-batch gradient descent, that curvature settles near two over the rate.
We find the same dependence in the rows of a paper that argued for flatness, with another measure.

*Predicting generalisation.* #cite(<jiang2020>, form: "prose") compared many measures over a large grid of networks, and found those based on sharpness among the best.
They warned that a correlation over a whole grid can come from one setting that moves both quantities, and #cite(<dziugaite2020>, form: "prose") showed that a measure which does well on average can fail when a single setting changes.
Holding the rate and the size fixed, as we do, follows their advice.
The sum of training losses was proposed by #cite(<lyle2020>, form: "prose"), who relate it to the marginal likelihood, and #cite(<ru2021>, form: "prose") use it to rank architectures early in training.
