#import "floats.typ": *

= The claims, one by one <claims>

#see("claims") lists the two papers' claims and a few questions of our own, and judges each twice: by its paper's own numbers, and by our runs.
A claim is a range in which a quantity should lie. It _holds_ if the 95% interval lies inside that range, _fails_ if it lies outside, and is otherwise _undecided_.
We count a correlation under #n("negligible") as negligible, and accuracies within #spelt(value("equal")) point as equal.
A verdict on our sharpness must stand under both readings of its threshold.
Each of ours names its setting, and a claim that fails on a frozen network may still hold for the paper's own.
A task's name alone stands for its untuned and its tuned runs, whose evidence is in #see("sets") and #see("sam").
By the papers' own numbers, #n("print-holds") claims hold, #spelt(value("print-fails")) fail, and #spelt(value("print-undecided")) are undecided.

#show-saved("claims", here: true)

= Limitations <limitations>

*Missing runs.* The frozen design #given(rows("progress").all(it => it.saved.value == it.planned.value))[has been run whole] (#see("progress")).
But at the papers' own size we have trained #given(rows("links", "Speed and gap", "Full size").len() == 1)[only the MLPs] as a whole grid.
What we say of the first paper's other whole networks rests on its printed rows, which are rounded and have one seed each.

*Frozen networks.* A head on pretrained features is a small network with an easy task, and need not behave as a whole ResNet-50 or BERT does.

*Missing text.* We lack the second paper's main text. Its hyperparameters, and all but two of its algorithms, are our reconstruction.

*Many questions.* The intervals are not corrected for the number of claims, so a verdict or two near an edge may be chance.
We chose our own questions after reading the printed rows.

*Holding settings fixed.* With one seed at each setting, a partial correlation removes only what the settings explain separately.
A link that survives it may still come from their interplay.

= Conclusion

The first paper's measurements hold up. Its MLPs can be rebuilt from a few printed rows, and over its grids networks that train faster do have smaller gaps.
Its explanation does not follow from them.
The learning rate moves both speed and flatness, and speed predicts the gap as well among networks of equal sharpness as among all, in its control and in ours.
Only among MLPs do our runs leave room for that explanation.

The second paper's idea of comparing populations is sound, but the unit has to be the run.
With frozen networks, plain SGD is #given(rows("sam").filter(it => it.optimizer.text == "SGD").all(it => "worse" not in (it.score_verdict.text, it.equal_score_verdict.text, it.a_score_verdict.text)))[nowhere shown to be worse than SAM], and on images the lowest loss is as good a choice as the best validation score.
On GoEmotions it can score lower, so a validation set is still worth its cost.
