#import "floats.typ": *

= Results: flatness and training speed

== "Faster is flatter" is the learning rate's doing <rate>

#let printed(group) = row("rate", "Printed", group)
#let (control, ours, all) = (printed("Control"), row("rate", "50,000 images", "MLP"), rows("rate"))
#let fixed(group) = row("fixed", "Printed", group)

#show-saved("rate-plot")

In the printed control group, faster networks are flatter, at $tau$ = #positive(control.both_tau), and flatter ones have smaller gaps, at #positive(control.flat_tau).
That is the paper's case.
But sharpness follows the learning rate #given(control.rate_tau.high < -0.8)[almost perfectly], at #negative(control.rate_tau).
The noise that a network can bear grows as #given(calc.abs(fixed("Control").power.value - 0.5) < 0.05)[about the square root] of its rate: the fitted power is #fixed("Control").power.text.
The networks fall into five clusters, one for each rate, and the correlations run between the clusters (#see("rate-plot")).

Within the clusters the picture changes (#see("rate")).
At one rate, the link between speed and sharpness is reversed, at #negative(control.both_tau_within).
Width accounts for the direction: at one rate a wider network trains faster, at #negative(cell("width-speed")), and is sharper, at #positive(cell("width-sharpness")).
The link between sharpness and the gap turns to #undecided(control.flat_tau_within).
That interval includes zero, so we can say that the link is no longer shown, and not that it is reversed.
Speed, in contrast, still predicts the gap, at #positive(control.speed_tau_within).

#show-saved("rate")

The control is no exception.
In #given(all.filter(it => it.group.text != "SGLD").all(it => it.rate_tau.side == "negative" and it.both_tau.side == "positive"))[every grid trained by SGD], our own MLPs included, a higher rate gives a flatter network and faster networks are flatter.
At one rate, #given(all.all(it => it.both_tau_within.value < 0))[the estimate of that link is negative in all #spelt(all.len()) grids], although its interval excludes zero only #given(all.filter(it => it.both_tau_within.side == "negative").map(it => it.group.text) == ("Control", "Logit averaging"))[in the control and under logit averaging].
Nor does flatness at one rate go with a smaller gap #given(all.all(it => it.flat_tau_within.side != "positive"))[in any grid].
Among MLPs it goes with a larger one, at #negative(printed("MLP").flat_tau_within) in print and #negative(ours.flat_tau_within) in our runs.
SGLD makes the same point from the other side.
There a higher rate gives a _sharper_ network, at #positive(printed("SGLD").rate_tau), and the link between speed and flatness is not seen: #undecided(printed("SGLD").both_tau).

The paper's hypothesis also has a direct test, which it does not make.
If flatness connects speed to the gap, then speed should say nothing more about the gap among equally flat networks.
In the control, Spearman's $rho$ of speed and gap is #short(positive(fixed("Control").speed_rho)), and at equal sharpness it is still #positive(fixed("Control").speed_partial_rho) (#see("fixed")).
For ResNets it goes from #short(positive(fixed("ResNet").speed_rho)) to #positive(fixed("ResNet").speed_partial_rho).
Only #given(rows("fixed").filter(it => it.speed_rho.side == "positive" and it.speed_partial_rho.side != "positive").map(it => it.group.text) == ("Logit averaging",))[under logit averaging] does a link fade, and there the interval, #undecided(fixed("Logit averaging").speed_partial_rho), allows almost anything.

== What the paper leaves out can be recovered <recovery>

#let targets = rows("targets")

The paper gives no batch size, initialisation or scaling of the pixels, and does not say what a width of 8 means.
For the MLP, #spelt(value("mlp-calibration")) printed rows were enough to choose them: #n("mlp-unit") units for each unit of width, batches of #n("batch") with momentum #n("momentum"), pixels in $[-1, 1]$, and PyTorch's default initialisation.
Those rows are calibration. We fixed four targets for the others, and then trained all #n("mlps") networks on all of CIFAR-10.

#show-saved("recovery-plot")

#given(targets.all(it => it.met.value))[All four targets are met] (#see("recovery-plot"), #see("targets")).
On the #targets.at(0).n.text held-out rows, our test accuracy differs from print by #targets.at(0).value.text points on average, and our TSE-EMA by a median #targets.at(1).value.text%.
We rank the rows as the paper does, at $tau$ = #targets.at(2).value.text for speed and #targets.at(3).value.text for sharpness.
The recipe need not be the authors' own, since other batch sizes and momenta can give the same effective step.
But the printed rows are evidently sound measurements, and our runs can stand beside them as a replication.

#let (seed, print) = ("our first seed", "print").map(other => row("chance", other))

Part of the difference is chance. In #seed.runs.text further runs on other seeds, accuracy is #seed.accuracy.text points from our first seed's on average, and TSE-EMA #seed.speed.text.
The same runs are #given(print.accuracy.value > seed.accuracy.value and print.speed.value > seed.speed.value)[farther from print], by #print.accuracy.text points and #print.speed.text (#see("chance")), so our recipe is probably not quite the authors'.

The misses are informative. Our sharpness is undefined, or far above print, for networks whose training error is near the threshold of #n("threshold"), as its definition requires. The printed rows show no such thing.
If the threshold applies to the _rise_ in error, agreement with print goes from #cell("threshold-absolute").text #given(value("threshold-relative") > value("threshold-absolute"))[up to] #cell("threshold-relative").text.
We noticed this after the runs, and have kept the definition as it is printed.

#let conv(group, calibration) = rows("conv", group).find(it => it.calibration.value == calibration)
#let only(it, aim) = it.near.text == aim
#let pair(group, score) = [#conv(group, false).at(score).text against #conv(group, false).at(score + "_printed").text]

The convolutional networks are harder to recover, since the paper names little more than their family.
We screened candidates by their first epochs, and kept the closest (@choices).
For the control and the ResNet we trained the row that we had aimed at, and one of another depth and width (#see("conv")).
Both #given(("Control", "ResNet").all(group => conv(group, true).near.text == "both"))[come within our aim on their calibration rows], but #given(rows("conv").all(it => it.calibration.value or it.near.text != "both"))[no held-out row does].
There the control #given(only(conv("Control", false), "accuracy"))[has the printed accuracy but not the speed], with a TSE-EMA of #pair("Control", "tse_ema").
The ResNet #given(only(conv("ResNet", false), "speed"))[has the speed but not the accuracy], at #pair("ResNet", "test_accuracy").
Preconditioned SGLD @li2016 #given(rows("conv", "SGLD").all(it => only(it, "speed")))[has the speed but not the accuracy] on its calibration row. #given(conv("SGLD", false) == none)[We stopped its held-out row for lack of time], before it had reached the stopping loss.
So these networks resemble the paper's, and are not identified. We draw no conclusion from them.

#show-saved("conv")

== How small a study may be <size>

#let rung(size) = row("ladder", size + " images")
#let small(group) = row("small", group, "600 images")

A version of this study that takes minutes is tempting.
To see what it costs, we trained the same MLPs with the same recipe on 7,000 and on 1,000 images, for more epochs (#see("ladder")).
Over the whole grid, faster networks are flatter #given(("50,000", "7,000", "1,000").all(size => rung(size).both_tau.side == "positive"))[at every size].
At one rate the answers turn.
On 1,000 images faster networks are flatter even there, at #positive(rung("1,000").both_tau_within), and flatter ones have smaller gaps, at #positive(rung("1,000").flat_tau_within), just as the paper's hypothesis would have it.
On 7,000 both links hold, #given(("both_tau_within", "flat_tau_within").all(link => rung("7,000").at(link).high < rung("1,000").at(link).low))[but are weaker], at #positive(rung("7,000").both_tau_within) and #positive(rung("7,000").flat_tau_within).
At full size the first link is not seen, #undecided(rung("50,000").both_tau_within), and the second has the opposite sign, #negative(rung("50,000").flat_tau_within).
Unfinished runs #given(cell("finished, 50,000 images").high < cell("finished, 1,000 images").low)[do not explain why the first link is so far below that on 1,000 images]: without them it is #n("finished, 50,000 images") at full size.
So even 7,000 images are too few: the answers turn somewhere above that.

#show-saved("ladder")

Our smallest setting has all six groups, on 600 images, with narrow networks and a recipe that is not the paper's (#see("size-plot")).
There the central result itself turns: in the control, faster networks have _larger_ gaps, at #negative(small("Control").speed_tau).
That is not noise, since a second seed ranks the gaps much as the first does, at #positive(row("seeds", "seed 1").tau).
It is depth: deeper networks fit these few images sooner and generalise worse, at #negative(row("seeds", "speed, along depth").tau), while along width the paper's link holds, at #positive(row("seeds", "speed, along width").tau).
A small study can thus give a precise and repeatable answer that is wrong for the large one, and so we let none contradict a paper.

#show-saved("size-plot")

== The null result under augmentation rests on unfinished runs <unfinished>

#let augmented = row("unfinished", "Printed", "Augmentation")
#let mlp = row("unfinished", "50,000 images", "MLP")

Under augmentation the paper finds no link between speed and the gap, and suggests as the reason that training and test images then differ.
There is a plainer one.
The gap is the test error minus the training error, so the printed rows give the training error away.
By that sum, #augmented.unfinished.text of these networks are unfinished, with up to #n("worst-training-error") training error.
A slow network has the higher test error, but it has also been cut off sooner in its progress, and in the gap the two cancel (#see("unfinished-plot")).

#show-saved("unfinished-plot")

Over all the group's runs, speed and gap have $tau$ = #undecided(augmented.gap_tau).
Over the finished ones it is #positive(augmented.finished_tau), an interval that #given(augmented.finished_tau.low < 0.05)[only just] excludes zero, since those runs come from #spelt(value("finished-architectures")) architectures.
The firmer evidence needs no selection of runs: speed predicts the _test error_ at #positive(augmented.test_tau), #given(augmented.test_tau.value > row("unfinished", "Printed", "Control").test_tau.value)[no worse than] in the control.
The paper's other weak result, for MLPs, has the same cause (#see("unfinished")).
In our replication #mlp.unfinished.text of them are unfinished, and without those $tau$ rises from #undecided(mlp.gap_tau) to #positive(mlp.finished_tau).
