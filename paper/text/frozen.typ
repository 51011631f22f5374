#import "floats.typ": *

== Residual heads on a frozen network give the same answers <frozen>

#let link(name) = row("links", name, "Frozen", "Control")
#let explained(name) = row("explained", "Control, frozen", name)
#let reading(name) = row("readings", "Control, frozen", name)
#let (ended, floor) = (row("overview", "Frozen", "Control"), row("floor", "Control, frozen"))
#let claims = rows("claims", "1").filter(it => it.claim.text.starts-with("Control") and it.setting.text == "Frozen")

We chose those questions after reading the printed rows, so they need a test on new networks.
Our frozen control is one: #ended.runs.text heads over the same grid, #given(ended.unfinished.value == 0)[none of them unfinished].
#given(claims.all(it => it.by_us.text == it.by_print.text))[On all #spelt(claims.len()) claims about the control, they give the same verdict as the printed rows] (#see("claims")).
Faster heads are flatter ($tau$ = #short(positive(link("Speed and sharpness").grid))) and have smaller gaps (#short(positive(link("Speed and gap").grid))).
At one rate the first link is again reversed (#short(negative(link("Speed and sharpness").rate))), and with the size fixed too, #given(("Speed and sharpness", "Speed and gap").all(name => link(name).fixed.side == "undecided"))[both are undecided].
Little is left to vary by then: the gap's standard deviation over the whole grid is only #floor.gen_gap_grid.text, and seeds alone give #floor.gen_gap.text (#see("floor")).

Among equally flat heads, speed still predicts the gap (#see("explained")), by the paper's sharpness ($rho$ = #short(positive(explained("As printed").partial_rho))) and by the trace of the Hessian (#short(positive(explained("Hessian's trace").partial_rho))).
That does not hold for every reading of flatness.
Sharpness _per weight_ no longer counts a large network as sharp, and among heads that are equal by it, the link is reversed (#short(negative(explained("Per weight").partial_rho))).
It also follows the gap #given(reading("Per weight").gap_grid.low > reading("As printed").gap_grid.high)[more closely] than the paper's measure does, at $tau$ = #short(positive(reading("Per weight").gap_grid)) against #short(positive(reading("As printed").gap_grid)).
But dividing by the number of weights puts the size into the measure, and with rate and size fixed its link to the gap is #given(reading("Per weight").gap_fixed.side == "undecided")[undecided] too.
So in the control our finding concerns the paper's measure, and leaves open whether some other flatness explains the link.

#let normalised(name, source) = row("links", name, source, "ResNet").grid

Heads with batch normalisation differ from the control in the two ways that the paper reports for its ResNets.
Speed predicts their gap #given(verdict-on("ResNet: the link is stronger", "Frozen") == "holds")[better] ($tau$ = #short(positive(normalised("Speed and gap", "Frozen")))), and their sharpness #given(("Frozen", "print").all(on => verdict-on("ResNet: flatness follows", on) == "holds"))[less well] (#short(positive(normalised("Speed and sharpness", "Frozen")))).
The printed ResNets have #short(positive(normalised("Speed and gap", "Printed"))) and #short(positive(normalised("Speed and sharpness", "Printed"))).
For our heads, #given(rows("explained", "ResNet, frozen").all(it => it.partial_rho.low > float(n("negligible"))))[none of our #spelt(rows("explained", "ResNet, frozen").len()) readings of flatness] accounts for the link: at equal flatness, $rho$ is still #span(rows("explained", "ResNet, frozen"), "partial_rho").

#let averaged = row("explained", "Logit averaging, frozen", "As printed")

Logit averaging was the one printed group in which flatness might explain the link.
Among our heads it #given(verdict-on("Logit averaging: flatness may", "Frozen") == "fails")[does not]: $rho$ of speed and gap is #short(positive(averaged.rho)), and #short(positive(averaged.partial_rho)) at equal sharpness.
Our SGLD heads #given(verdict-on("SGLD: the link", "Frozen") == "holds")[have the link too], but they say little about SGLD.
Their noise is weak enough to let them reach the stopping loss, and #given(calc.abs(row("overview", "Frozen", "SGLD").accuracy.value - ended.accuracy.value) < 0.001)[moves their mean accuracy by under a tenth of a point].
