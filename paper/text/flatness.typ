#import "floats.typ": *

= Results: flatness and training speed

#let link(name, source, group) = row("links", name, source, group)
#let (both, flat, speed, test) = ("Speed and sharpness", "Sharpness and gap", "Speed and gap", "Speed and test error")
#let control(name) = link(name, "Printed", "Control")
#let surviving(name) = rows("links", name, "Printed").filter(it => it.fixed.side == "positive").map(it => it.group.text)

== The learning rate makes networks both fast and flat <rate>

Over the printed control grid, the paper's three links are all there.
Faster networks are flatter ($tau$ = #short(positive(control(both).grid))), flatter ones have smaller gaps (#short(positive(control(flat).grid))), and so do faster ones (#short(positive(control(speed).grid))).
But sharpness follows the learning rate #given(row("rate", "Printed", "Control").rate_tau.high < -0.8)[almost perfectly], at #short(negative(row("rate", "Printed", "Control").rate_tau)).
The networks fall into five clusters, one for each rate, and the correlations run between the clusters (#see("rate-plot")).

#show-saved("rate-plot")

Within a cluster, only the size of the network varies.
A larger network trains faster (#short(negative(cell("size-speed")))), and since this measure puts noise on every weight, it also looks sharper (#short(positive(cell("size-sharpness")))).
So at one rate the link between speed and sharpness is reversed (#short(negative(control(both).rate))), which is an effect of size and says nothing against flatness.
With rate and size both fixed, $rho$ is #short(undecided(control(both).fixed)), and #given(surviving(both) == ())[none of the six printed groups] still shows that faster networks are flatter (#see("links-plot")).
#given(surviving(flat) == ())[Nor does any] show that flatter networks have smaller gaps.
Little is left to vary by then, and the intervals are wide: these links are not shown, which is not to say that they are absent.

#show-saved("links-plot")

Speed fares somewhat better.
With rate and size fixed, it still predicts the gap #given(surviving(speed) == ("Logit averaging", "SGLD"))[under logit averaging and SGLD, though not in the control], and it predicts the test error #given(surviving(test) == ("SGLD", "MLP"))[under SGLD and for the MLPs].
Our own MLPs agree with that last result, at $rho$ = #short(positive(link(test, "Full size", "MLP").fixed)) against the printed #short(positive(link(test, "Printed", "MLP").fixed)).

== Sharpness does not account for the link between speed and the gap <explains>

#let equal(group) = row("rate", "Printed", group)

The paper's hypothesis has a direct test, which it does not make.
If flatness connects speed to the gap, then speed should say nothing more about the gap among equally flat networks.
In the control, Spearman's $rho$ of speed and gap is #short(positive(equal("Control").speed_rho)), and at equal sharpness it is still #short(positive(equal("Control").speed_partial_rho)) (#see("rate")).
For ResNets it goes from #short(positive(equal("ResNet").speed_rho)) to #short(positive(equal("ResNet").speed_partial_rho)).
Only #given(rows("rate", "Printed").filter(it => it.speed_rho.side == "positive" and it.speed_partial_rho.side != "positive").map(it => it.group.text) == ("Logit averaging",))[under logit averaging] does a link fade, and there the interval allows almost anything.
This test is over the whole grid, as the paper's claim is, and it concerns the paper's own measure of sharpness.

#include "frozen.typ"

== The printed MLPs can be rebuilt <recovery>

#let targets = rows("targets")

The paper gives no batch size, initialisation or scaling of the pixels, and does not say what a width of 8 means.
For the MLP we chose them by trying #spelt(value("mlp-calibration")) printed rows: #n("mlp-unit") units for each unit of width, batches of #n("batch") with momentum #n("momentum"), pixels in $[-1, 1]$, and PyTorch's default initialisation.
Those rows are calibration. We fixed four targets for the others, and then trained all #n("mlps") networks on all of CIFAR-10.

#show-saved("recovery-plot")

#given(targets.all(it => it.met.value))[All four targets are met] (#see("recovery-plot"), #see("targets")).
On the #targets.at(0).n.text held-out rows, our test accuracy differs from print by #targets.at(0).value.text points on average, and our TSE-EMA by a median #targets.at(1).value.text%.
We rank the rows' speed as the paper does, over the grid ($tau$ = #targets.at(2).value.text) and #given(value("speed-one-rate") > 0.8)[at one rate too] (#n("speed-one-rate")).
The agreement on sharpness (#targets.at(3).value.text) means less: the rate alone ranks the printed values #given(value("sharpness-by-rate") > targets.at(3).value.value)[better] (#n("sharpness-by-rate")), and at one rate we agree only at #n("sharpness-one-rate").
With the threshold on the rise in error, the agreement over the grid is #given(value("threshold-relative") > value("threshold-absolute"))[closer] (#short(n("threshold-relative"))), which is why we report both readings.

#let (seed, print) = ("our first seed", "print").map(other => row("chance", other))

Part of the difference is chance. On other seeds, accuracy is #seed.accuracy.text points from our first seed's on average.
The same runs are #given(print.accuracy.value > seed.accuracy.value)[farther from print], at #print.accuracy.text points, so our recipe is probably not quite the authors'.
We could not identify the convolutional networks. Our closest candidates #given(rows("conv").all(it => it.calibration.value or it.near.text != "both"))[match no held-out row] in both accuracy and speed (#see("conv")), and we draw no conclusion from them.

== Among MLPs, flatness fares better <size>

#let reading(images, name) = row("readings", "MLP, " + images, name).gap_fixed
#let others = ("7,000 images", "1,000 images", "frozen")

We also trained those MLPs on 7,000 and on 1,000 images, and as heads on the frozen network.
In all three, flatter networks do have smaller gaps, with rate and size fixed and #given(others.all(each => reading(each, "Rise in error").side == "positive"))[under both readings of the threshold], at $rho$ = #others.map(each => short(positive(reading(each, "As printed")))).join(", ", last: " and ") (#see("readings")).
At equal sharpness, speed is #given(others.all(each => row("explained", "MLP, " + each, "As printed").partial_rho.side == "undecided"))[no longer shown to predict the gap], so for these networks the paper's explanation may be right.
For whole MLPs on all 50,000 images, #given(("As printed", "Rise in error").all(each => reading("full size", each).value < 0))[neither reading shows that flatter networks have smaller gaps].
One even reverses the link (#short(negative(reading("full size", "As printed")))), but the other does not (#short(undecided(reading("full size", "Rise in error")))), so we claim no reversal.
A smaller study can thus find a link that the paper's own setting does not show.
That setting is also #given(rows("overview").filter(it => it.group.text == "MLP" and it.unfinished.value > 0).map(it => it.source.text) == ("Printed", "Full size"))[the only one of the four in which MLPs are left unfinished], so we cannot say that the amount of data is the cause.

== Cutting runs short weakens the link over a grid <unfinished>

#let augmented = row("unfinished", "Printed", "Augmentation")

Under augmentation the paper finds no link between speed and the gap, and suggests as the reason that training and test images then differ.
There is a plainer candidate.
The printed rows give their training error away, and #augmented.unfinished.text of these networks are unfinished, with up to #n("worst-training-error") training error.
A slow network has the higher test error, but also the higher training error, and in the gap the two cancel (#see("unfinished-plot")).
Without those runs, $tau$ of speed and gap rises from #short(undecided(augmented.all_tau)) to #short(positive(augmented.finished_tau)).
But the finished runs are those of high rate and large size, and with both fixed the link is #given(augmented.fixed_rho.side == "undecided")[undecided] (#see("unfinished")).

#let (cut, whole) = rows("continued", "Augmentation, frozen")

The direct test is to train such runs on, and we fixed it before ours had ended.
At the paper's cap, #cut.unfinished.text of our augmented heads are unfinished, and $tau$ is #short(undecided(cut.grid_tau)).
Trained on, #spelt(whole.unfinished.value) are unfinished, and $tau$ rises by #positive(whole.grid_tau_change) to #short(whole.grid_tau.text) (#see("continued"), #see("continued-plot")).
So the cap alone can change the sign of the estimate over a grid, though the link that remains is #given(whole.grid_tau.side == "undecided")[undecided].
With rate and size fixed, training on #given(whole.fixed_rho.value < cut.fixed_rho.value)[brings no such gain]: $rho$ goes from #short(cut.fixed_rho.text) to #short(undecided(whole.fixed_rho)).
Our augmentation has only two fixed views of each image, and #given(verdict-on("Augmentation shrinks", "Frozen") != "holds")[is not shown to shrink the gap], so it is far weaker than the paper's.
