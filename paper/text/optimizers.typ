#import "floats.typ": *

= Results: optimizers as populations <optimizers>

#include "tasks.typ"
#include "strengths.typ"

== Six functions, and the Metropolis rule as printed <functions>

On functions of two variables the question is who finds a global minimum.
A noisy optimizer stops wherever its last kick left it, so we classify each of #n("starts") end-points by its basin, after a noiseless descent, and tune every strength on other starts.
Gradient descent misses on #spelt(value("functions-gd-misses")) of the six functions.
Basin hopping does better on #given(value("hopping-gains") == value("functions-gd-misses"))[all of those], and noise or SAM on #spelt(value("noise-gains")) (#see("global")).

The paper's Algorithms 10 and 11 perturb a point, descend from there, and accept the result by comparing it with the _perturbed_ point.
A descent ends no higher than it began, so the comparison is passed before the temperature is consulted.
Run as printed on Rastrigin's function, the rule rejects #given(value("perturbed-rejections") == 0)[none] of #n("perturbed-hops") hops, and is plain basin hopping under another name.
Compared with the point from before the hop, as is usual, it rejects #n("incumbent-rejections") of #n("incumbent-hops"), and #given(rows("metropolis", "the point before the hop").all(it => it.found.value > 0.99))[almost always] finds the global minimum, which the printed rule reaches in #span(rows("metropolis", "the perturbed point, as printed"), "found") of the starts (#see("metropolis")).
We use the usual rule everywhere else. The authors' code may do so too.

== What the p-values can bear <p-values>

The paper tests fifty checkpoints against fifty, as if they were independent.
Checkpoints of one run share its history, and in simulation such a test finds differences between identical optimizers far more often than its level allows (#see("p-plot")).
Our runs show the same without any model of the noise.
When we set half of an optimizer's seeds against the other half, the test on checkpoints reports a difference in #span(rows("splits"), "on_checkpoints") of the splits, and a test on runs in #span(rows("splits"), "on_runs") (#see("splits")).

#show-saved("p-plot")

A test so eager should seldom report no difference, which makes the printed p-values a puzzle.
For #n("cells") of them the supplement also prints both sets' means and deviations.
Normal populations with those moments would give $p < 0.05$ in #n("implied-rejections") cases. The printed values do so in #n("printed-rejections"), and only #spelt(value("both-reject")) cases are in both lists.
The two rank the cases #given(cell("p-agreement").side == "undecided")[no more alike than chance would], at $tau$ = #short(n("p-agreement")).
#given(value("impossible") > 0)[In #spelt(value("impossible")) cases] no two sets of fifty with the printed moments, of any shape, could give the printed value.
And in #n("set-b-lower") cases SetB, which is chosen for its score, has a lower mean score than SetA.
We cannot tell whether the means or the p-values are at fault. They cannot all describe the same sets.
