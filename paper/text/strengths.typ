#import "floats.typ": *

== Forced flatness brings neither speed nor a smaller gap <strengths>

#let tried = rows("strengths")
#let flatter = tried.filter(it => it.relative_sharpness_verdict.text == "flatter")
#let (sam, noise) = (true, false).map(wanted => flatter.filter(it => (it.optimizer.text == "SAM") == wanted))
#let sharper = noise.filter(it => it.adaptive_sharpness.low > 1)
#let best = tried.sorted(key: it => it.score.value).last()

So far flatness was only observed. SAM and noise let us set it, which tests the first paper's idea by experiment.
On CIFAR-10 we ran SAM, NiM, NiG and SGLD at #spelt(tried.filter(it => it.optimizer.text == "SAM").len()) strengths each, under the untuned recipe, and measured every run where it first reached the same training loss (#see("strengths"), #see("strengths-plot")).
#given(verdict-on("Noise or SAM, at some", "CIFAR-10,") == "fails")[No strength is shown to raise the test score by more than the margin]: the largest gain is #given(best.optimizer.text == "SAM")[SAM's], of #short(best.score.text).
#let arrived = tried.filter(it => it.epochs_run.text != "–")
Of the #arrived.len() strengths at which every run reaches that loss, #spelt(flatter.len()) make the network flatter than plain SGD does.
#given(verdict-on("A network that is forced to be flatter trains", "CIFAR-10,") == "fails" and flatter.all(it => it.epochs_run.low > 1))[All of them train more slowly], in #span(flatter, "epochs_run") times the steps, and #given(verdict-on("A network that is forced to be flatter has", "CIFAR-10,") == "fails")[none has a smaller gap].
Noise, though, #given(noise.all(it => it.weight_norm.low > 1))[also makes the weights larger], which by itself makes a network look flat.
By a sharpness that ignores their scale @kwon2021, #spelt(sharper.len()) of those #spelt(noise.len()) noisy networks are sharper, and #given(sharper == noise.filter(it => it.gen_gap.low > 0 and it.gen_gap.high > value("margin")))[they are the ones with larger gaps].
SAM is the cleaner test: #given(sam.last().adaptive_sharpness.high < 1)[it can flatten the network by both measures], and #given(sam.all(it => -value("margin") < it.gen_gap.low and it.gen_gap.high < value("margin")))[the gap stays as it was].
