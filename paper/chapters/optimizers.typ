#import "../sheet.typ": *
#let design = fact("optimizers-design")
#let printed = fact("optimizers-printed")

// The verdict on a claim and what it rests on, or the tasks whose runs it lacks.
#let answer(name, claim) = {
  let found = fact("optimizers-claim-" + name)
  if found.verdict != "not run" [That #claim is *#found.verdict*. #found.measured. ]
  if found.missing != "" { not-run[the test of whether #claim, on #found.missing] }
}

= Optimizers on real tasks, as populations <optimizers>

== The question

A benchmark usually judges an optimizer by one trained model.
#cite(<inan2024>, form: "prose") propose to judge it by a population: the checkpoints that it passes on several runs.
They pick two populations of #design.set-size models.
_SetA_ holds those of lowest training loss, which is what an optimizer is asked to find.
_SetB_ holds those of best test score, which is what its user wants.
If the two sets perform alike, then optimising well is enough to generalise well, and that is what they report for eight optimizers on four tasks.
They also report that noise and basin hopping match SAM, with half its gradient evaluations.

We have only that paper's supplement, which gives the results but no hyperparameter.
Our runs therefore repeat its design and not its numbers, and we show them apart from the printed ones.

== Method

*Tasks.* CIFAR-10 and CIFAR-100 @krizhevsky2009 are scored by accuracy.
GoEmotions @demszky2020, where a comment may have several of 28 labels, and the irony task of TweetEval @barbieri2020 are scored by macro-F1.
The paper trains ResNet-50 @he2016 on the images and fine-tunes BERT @devlin2019 on the texts.
#if run-scale == "demo" [At demo scale, handwritten digits stand in for all four tasks.]

*Optimizers.* The plain optimizer is called SGD throughout, although on text it is AdamW. The other seven wrap it.
NiG adds noise to each gradient, NiM adds noise to the weights now and then @jin2017, and SAM steps along the gradient of the worst nearby point @foret2021.
The four kinds of basin hopping @wales1997 perturb in one of those two ways, search locally, and then keep the result always (BH) or by the Metropolis rule (MpBH); they end at the best point that they have seen.

*Two experiments.* Both are defined for #design.tasks at this scale, and both keep the rate constant and the same for every optimizer.
In the _doses_, NiG, NiM, SAM and SGLD @welling2011 each run at #design.rungs strengths, meant to range from harmless to harmful, until the training loss first reaches a common value.
The best strength on validation data, from a range that grows if the best lies on its edge, goes into the _race_.
There the eight optimizers take equally many steps, on #design.seeds seeds that took no part in the tuning, and leave #design.checkpoints checkpoints a run.
The tests and margins were fixed before these runs. #see("assumptions") lists every choice.

*Statistics.* Runs with one seed start from the same weights and draw the same batches.
We reduce each run to one number, test the differences between such pairs with a t-test, and correct over the optimizers by Holm's method @holm1979.
Failing to find a difference does not show that there is none.
So two things are called _equivalent_ only if two one-sided tests @schuirmann1987 place their difference within #design.margin, a margin fixed beforehand.
What is neither different nor equivalent is _undecided_.

#tab("optimizers-setup")

== What the paper prints

#see("optimizers-printed-tests") gathers the paper's tests of SetA against SetB on its main models.
On the test score they give #printed.score, and on the training loss #printed.loss.
#see("optimizers-printed-image") and #see("optimizers-printed-text") cover #printed.models, with #printed.architectures.
The paper reads the large p-values as showing that the two sets are the same.

Four things stand in the way of that reading.
The checkpoints of one run are not independent, which both tests assume.
The two sets may share members, which pulls them together.
SetB is chosen on the very test scores that are then compared, which pushes them apart.
And a large p-value may only mean a weak test.
The printed numbers also disagree with each other in places (#see("optimizers-errata")), so we do not treat them as targets.

#tab("optimizers-errata")

== Is the lowest loss as good as the best score?

In an unfinished run both sets are the last checkpoints, and cannot differ.
So an optimizer counts only if its training error ends at #design.fitted or less.
SetB is chosen on validation data, as a user would have to choose it, and each run gives one number: the mean test score of its SetB checkpoints minus that of its SetA checkpoints.
Losses count as equal within a factor of #design.ratio.

#answer("score", [SetA scores as well as SetB])
#if has("optimizers-sets") [
  #answer("loss", [the two have the same training loss])
  #see("optimizers-sets") has each optimizer, with the overlap of its sets and the paper's test.
]
#if has("optimizers-architectures") [#answer("architectures", [the same holds on further architectures]) (#see("optimizers-architectures"))]

#tab("optimizers-sets")

== Do noise and hopping match SAM with half its gradients?

SAM needs two gradients for a step, so at equal steps the others have half as many, plus one for each batch that judges a hop.
We test the claim there, on SetB, and read the same runs at equal gradients too.
Matching SAM means something only if SAM gains something, so the plain optimizer is the control: unless it is worse than SAM, the claim stays undecided.

#answer("sam", [noise and hopping match SAM])

#tab("optimizers-sam")

== Does the noise do anything?

An optimizer whose noise is too weak is the plain one under another name.
So each dose is set against plain twins with the same seeds, in the test score of its best checkpoints on validation data and in its summed training loss, and the size of its perturbation stands beside that of a step.

#answer("noise", [some strength raises the test score])

#tab("optimizers-doses")

#if has("optimizers-short") [
  #let short = fact("optimizers-short-counts")
  == Short runs, which decide no claim

  We also ran the eight optimizers briefly, with small models and a cosine schedule, all with equally many gradients, so that SAM takes half the steps.
  Each had #short.trials trials over its rate and its strength.
  *These runs are unfinished:* their median training errors are #short.errors.
  Against the plain optimizer, the others are better in #short.better and worse in #short.worse of #short.cells comparisons (#see("optimizers-short")).
  That describes the start of training, at strengths that may be too weak to matter.

  #tab("optimizers-short")
]

#if has("optimizers-tests") [
  #let sets = fact("optimizers-sets-counts")
  == The paper's procedure on our runs

  #see("optimizers-tests") has the paper's tests for each of our main models.
  The Mann–Whitney test separates SetB's scores from SetA's in #sets.rejected of #sets.cells cases, and on average the two sets share #sets.overlap of their checkpoints.
  #if has("optimizers-curves") [#see("optimizers-sets-score") and #see("optimizers-sets-loss") show the populations, and #see("optimizers-curves") the learning curves.]
  For the reasons above, none of this decides a claim.

  #fig("optimizers-sets-score")
  #fig("optimizers-sets-loss")
]

== What testing checkpoints does to false alarms

#let simulated = fact("optimizers-alarms-simulated")
Populations invite a second use: to compare one optimizer's checkpoints with another's.
But checkpoints of one run share its initial weights and its history, so ten of them carry less than ten runs' worth of evidence, and a test that counts them as ten is overconfident.
#see("optimizers-alarms") simulates two optimizers that do not differ at all.
With a correlation of #simulated.correlations between the checkpoints of a run, tests on checkpoints find a difference in #simulated.checkpoints of the trials, at a nominal 5%.
The test on runs does so in #simulated.runs.
#if has("optimizers-splits") [
  #let real = fact("optimizers-alarms-measured")
  Our own runs allow the same check without a model of the noise (#see("optimizers-splits")).
  Testing half of an optimizer's seeds against its other half, the test on checkpoints raises an alarm in #real.checkpoints of the splits, and the test on runs in #real.runs.
]

#fig("optimizers-alarms")
#tab("optimizers-splits")

== Limits

All runs of a task share one split of the data, so the intervals cover the luck of the seed and not that of the sample.
Checkpoints of the larger data sets are scored on fixed samples.
Only the strength is tuned, at one rate, and basin hopping inherits it.
#if run-scale != "full" [The paper's own architectures do not fit this scale and were not run. SAM is designed for large networks, and may gain more there.]
