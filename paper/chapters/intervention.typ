#import "../sheet.typ": *
#import "optimizers.typ": answer, design

= Making a network flatter on purpose <intervention>

== The question

The first paper's evidence is correlational.
Even if flat networks are the fast ones across depths, widths and rates, anything that changes both would produce the same pattern.
The second paper's optimizers offer an experiment that neither paper runs.
SAM is built to find flat minima @foret2021, and noise is often credited with leaving sharp ones @keskar2017.
If flatness is the common cause of speed and of generalisation, then an optimizer that flattens a network should also shorten its training and narrow its gap.

== Method

Each dose of SAM or noise (@optimizers) has a twin under the plain optimizer, with the same initial weights, stream of batches and rate.
We set the optimizer ourselves, so whatever differs systematically between twins is its effect.
A network that has learnt less looks flatter, so both stop where they first reach the same training loss, and a dose counts only if all its runs get there.

*Sharpness* is $1 slash sigma^2$, where $sigma$ is the standard deviation of Gaussian noise on the weights that raises the training error by 0.1.
*Speed* is the number of steps taken. In gradients, SAM would be slower by definition.
The *gap* is training accuracy minus test accuracy; with several labels, an example is right only if all of them are.
Each is tested on paired seeds, with Holm's correction over an optimizer's strengths.
Sharpness and steps count as equal within a factor of #design.ratio, and gaps within #design.margin.

== Results

#answer("speed", [a flatter network trains faster])
#answer("gap", [a flatter network has a smaller gap])

#if has("optimizers-flatness") [
  #see("optimizers-response") shows dose against response, and #see("optimizers-flatness") has the numbers.
  Noise of a fixed size disturbs large weights less, so a network can look flatter merely by growing @dinh2017.
  #see("optimizers-flatness-checks") therefore gives the weights' norm and a sharpness that ignores their scale, and shows how equal the losses are.

  #fig("optimizers-response")
  #tab("optimizers-flatness")
]

== Limits

We intervene on the optimizer and not on flatness itself, and an optimizer changes more than one thing.
Noise raises the training loss directly, and SAM descends a different loss from the one whose speed we measure.
A flatter and slower network therefore shows that flatness is not sufficient for speed. It does not show that flatness plays no part.
Sharpness is measured at one loss, on a small sample of noise draws, whose error widens the intervals.
