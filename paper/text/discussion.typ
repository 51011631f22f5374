#import "floats.typ": *

= The claims, one by one <claims>

#see("claims") lists #n("claims") claims, and judges each twice: by its paper's own numbers, and by our runs.
A claim is a range in which a quantity should lie. It is _reproduced_ if our interval lies inside that range, and _undecided_ if the interval crosses its edge.
If the interval lies outside, the claim is _contradicted_ only where the evidence is the paper's own, or a run at its size. Otherwise it is _not reproduced in our setting_, which the row names.
We count a correlation under #n("negligible") as negligible, and accuracies within #spelt(value("equal")) point as equal.
A group of ours in which over #n("most-unfinished") of the runs are unfinished tests nothing, a rule that we added after seeing our augmented runs.

These intervals are corrected for the number of claims, and so are much wider than those above.
By the papers' own numbers, #spelt(value("print-reproduced")) claims are reproduced, #spelt(value("print-contradicted")) are contradicted, and #n("print-undecided") stay undecided.
The first paper's central observation, that faster networks have smaller gaps, is #verdict("Control: faster training", "print", "reproduced").
That flatness may explain it is #verdict("ResNet: flatness may explain", "print", "contradicted") for ResNets, and at this level #verdict("Control: flatness may explain", "print", "undecided") in the control.
Nine architectures are too few to settle most comparisons between groups.
On CIFAR-10, the second paper's claim about the lowest loss is #verdict("Models of lowest", "us", "not reproduced in our setting", on: "CIFAR-10").
Its claim about SAM stays #verdict("Noise and basin hopping match", "us", "undecided", on: "CIFAR-10") there: #given(rows("claims").any(it => it.values().any(cell => "“worse” in 6 of 6" in cell.text)))[all six rivals are worse], but our rule asks that every one be worse by more than the margin.

#show-saved("claims", here: true)

= Limitations <limitations>

*Size.* Of the first paper's six groups we trained #given(rows("rate", "50,000 images").len() == 1)[only the MLPs] as a whole grid at full size.
What we say of the other five rests on the printed rows, which are rounded and have one seed each.
Our closest networks do not stand in for theirs (@recovery).
For the second paper we used MLPs where it used ResNet-50 and BERT, with a constant rate and no augmentation.
Its claims may hold for those networks, and our verdicts say so.

*Missing text.* We lack the second paper's main text. Its hyperparameters, and all but two of its algorithms, are our reconstruction.

*Analyses after the fact.* We chose the questions of @rate and @unfinished after reading the printed rows, and their intervals are not corrected for that.
Holding the rate fixed leaves only depth and width to vary, over a narrow range.
So the reversal at one rate may be a fact about width under this measure, whose noise grows with the number of weights.
It shows that the link over the whole grid is the rate's, and it does not show that flatness is irrelevant to generalisation.
SAM's strongest dose on CIFAR-10 was added after the others had done no harm.

*Seeds.* Six seeds decide the differences on CIFAR-10, but leave most of those on irony open.

= Conclusion

The first paper's measurements hold up. Its MLPs can be rebuilt from a few printed rows, and its central observation survives our checks: networks that train faster have smaller gaps, in more of its groups than it claims once unfinished runs are set aside.
Its explanation does not follow from them.
Speed and flatness go together because the learning rate moves both, and when we force a network to be flatter it trains no faster.

The second paper's idea of comparing populations is sound, but the unit has to be the run, and the runs have to go past their best score.
Where ours do, on CIFAR-10, the lowest loss is not the best model, and SAM earns its second gradient.

Four habits would have prevented most of what we found, in those papers and in our own small runs.
Vary one setting at a time before reading a correlation over a grid.
Report the training error of every run.
Keep the plain optimizer as a control, and raise a perturbation until it does harm.
And print the rows, as the first paper did, since that is what made most of this analysis possible.
