#import "../sheet.typ": *
#let design = fact("optimizers-design")
#let printed = fact("optimizers-printed")
#let ours = has("optimizers-setup")

// How many comparisons got each verdict, in the order given.
#let tallied(verdicts, ..names) = {
  let found = (..names.pos(), "equivalent", "undecided", "too few runs").filter(name => name in verdicts)
  found.map(name => [“#name” in #verdicts.at(name)]).join(", ", last: " and ")
}

// The finding on the whole sets, and then on one checkpoint from each run.
#let judged(name, yes, no) = {
  let (sets, single) = fact("optimizers-claim-" + name).values().map(tasks => {
    let findings = (supported: yes, contradicted: no, undecided: [the interval does not settle it]).pairs()
    findings.filter(((verdict, _)) => tasks.at(verdict) != "").map(((verdict, words)) => [#words on #tasks.at(verdict)])
  })
  [#sets.join("; "). With one checkpoint from each run, #if single == sets [the same holds] else { single.join("; ") }]
}

= Optimizers on real tasks, as populations <optimizers>

== The question

A benchmark usually judges an optimizer by one trained model.
#cite(<inan2024>, form: "prose") propose to judge it by a population: the checkpoints that it passes on several runs.
They pick two populations of #fact("optimizers-set-size") models.
_SetA_ holds those of lowest training loss, which is what an optimizer is asked to find.
_SetB_ holds those of best test score, which is what its user wants.
If the two sets perform alike, then optimising well is enough to generalise well, and that is what they report for eight optimizers on four tasks.

We have only that paper's supplement, which gives the results but no hyperparameter.
Our runs therefore repeat its design and not its numbers, and we show them apart from the printed ones.

== Method

*Tasks.* CIFAR-10 and CIFAR-100 @krizhevsky2009 are scored by accuracy.
GoEmotions @demszky2020, where a comment may have several of 28 labels, and the irony task of TweetEval @barbieri2020 are scored by macro-F1.
The paper trains ResNet-50 @he2016 on the images and fine-tunes BERT @devlin2019 on the texts.
#if run-scale == "demo" [At demo scale, handwritten digits stand in for all four tasks.]
#if ours [Our runs use #fact("optimizers-data"). #see("optimizers-setup") gives the budgets and the models, with each task's main model first.]

*Optimizers.* The plain optimizer is called SGD throughout, although on text it is AdamW. The other seven wrap it.
NiG adds noise to each gradient, NiM adds noise to the weights now and then @jin2017, and SAM steps along the gradient of the worst nearby point @foret2021.
The four kinds of basin hopping @wales1997 perturb in one of those two ways, search locally, and then keep the result always (BH) or by the Metropolis rule (MpBH); they end at the best point that they have seen.
Every run has the same number of gradient evaluations, so SAM, which needs two for a step, takes half as many steps.
The forward passes that judge a hop are not charged.

*Settings.* At the _base_ setting all eight share one learning rate.
For the _tuned_ setting each gets #design.trials trials over its rate and the size of its perturbation, and keeps the one with the best validation score.
The reported runs then use #design.seeds seeds that took no part in the tuning. #see("assumptions") lists every choice.

*Statistics.* Runs with one seed start from the same weights and draw the same batches.
We reduce each run to one number, test the differences between such pairs with a t-test, and correct over the optimizers by Holm's method @holm1979.
Failing to find a difference does not show that there is none.
So two things are called _equivalent_ only if two one-sided tests @schuirmann1987 place their difference within #design.margin, a margin fixed beforehand.
What is neither different nor equivalent is _undecided_.

#if fact("optimizers-missing") != "" { not-run(fact("optimizers-missing")) }
#tab("optimizers-setup")

#if ours [
  #let scores = fact("optimizers-scores-counts")
  == Does any optimizer do better?

  #if fact("optimizers-near-chance") == "" [
    Every optimizer learns every task that was run: the 95% interval of its mean score lies above chance.
  ] else [
    The 95% interval of an optimizer's mean score lies above chance, except for #fact("optimizers-near-chance").
  ]
  #if fact("optimizers-diverged") > 0 [
    Of the runs, #fact("optimizers-diverged") diverged. They have no final score and are left out of the means, which flatters an unstable optimizer.
  ]
  #see("optimizers-curves-base") shows the learning curves at the base settings, and #see("optimizers-curves-tuned") those after tuning.

  #see("optimizers-scores") sets each optimizer against the plain one.
  At the base settings, the verdict is #tallied(scores.base, "better", "worse") of the #scores.cells comparisons.
  After tuning (#see("optimizers-settings")) it is #tallied(scores.tuned, "better", "worse").
  #if "better" not in scores.tuned [
    With equal budgets for training and for tuning, then, no optimizer is shown to beat the plain one at this scale.
  ] else [
    A gain after tuning belongs to the optimizer together with the rate that its trials chose.
  ]
  For a sense of size, tuning itself moved the mean score of all eight by: #fact("optimizers-tuning-gain").
  #let tuning = fact("optimizers-tuning-effect")
  It raised an optimizer's test score in #tuning.raised cases and lowered it in #tuning.lowered\; in the rest the score is that of the base setting.
  #let repeated = fact("optimizers-repeated")
  #if repeated.runs > 0 [

    The eight optimizers are not eight independent trials.
    NiM-BH follows NiM's path and differs only in ending at its best point, and a Metropolis rule that rejects no hop is plain basin hopping.
    So #repeated.runs of the #repeated.of base runs end exactly as another optimizer's run on that seed does.
  ]

  #fig("optimizers-curves-base")
  #tab("optimizers-scores")
]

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

#if ours [
  #let sets = fact("optimizers-sets-counts")
  == Is the lowest loss as good as the best score?

  We first follow the paper's procedure. #see("optimizers-sets-score") and #see("optimizers-sets-loss") show the two populations, and #see("optimizers-tests") has all its tests.
  At the tuned settings the Mann–Whitney test separates SetB's scores from SetA's in #sets.rejected of #sets.cells cases.
  On average #sets.overlap of SetB's checkpoints are in SetA too; the shorter the runs, the more the sets must overlap.

  Then we ask again in a way that can be answered.
  SetB is chosen on validation data, as a user would have to choose it, and each run gives one number: the mean test score of its SetB checkpoints minus that of its SetA checkpoints.
  #see("optimizers-sets") has both analyses side by side. The valid one gives #tallied(sets.verdicts, "SetB better", "SetA better") of the cases.

  Sets that share most of their members can hardly differ.
  After seeing how much ours do, we made the test of each claim stricter: its verdict must also hold when a run gives each set only its one best checkpoint.
  #see("optimizers-pooled") averages over the optimizers.
  With the whole sets, #judged("score", [the scores are equivalent], [the scores differ by more than the margin]).

  SetA has the lower training loss by construction, so the only question there is by how much.
  We take losses within #fact("optimizers-loss-margin") of each other as equal.
  With the whole sets, #judged("loss", [they are equal], [SetB's loss is higher]).

  #if has("optimizers-architectures") [
    Beyond the main models we ran #fact("optimizers-architectures"), at the base settings
    (#("optimizers-image", "optimizers-text").filter(has).map(see).join(" and ")\; #see("optimizers-sets-base") has the valid analysis of all base runs).
    With the whole sets, #judged("architectures", [the scores are equivalent], [the scores differ by more than the margin]).
  ]
  #if run-scale != "full" [
    The paper's own architectures do not fit this scale and were not run.
    #if run-scale == "laptop" [The budget allows a second architecture on CIFAR-10 only.]
  ]

  #fig("optimizers-sets-score")
  #fig("optimizers-sets-loss")
  #tab("optimizers-sets")
  #tab("optimizers-pooled")
]

== What testing checkpoints does to false alarms

#let simulated = fact("optimizers-alarms-simulated")
Populations invite a second use: to compare one optimizer's checkpoints with another's.
But checkpoints of one run share its initial weights and its history, so ten of them carry less than ten runs' worth of evidence, and a test that counts them as ten is overconfident.
#see("optimizers-alarms") simulates two optimizers that do not differ at all.
With a correlation of #simulated.correlations between the checkpoints of a run, tests on checkpoints find a difference in #simulated.checkpoints of the trials, at a nominal 5%.
The test on runs does so in #simulated.runs.
#if ours [
  #let real = fact("optimizers-alarms-measured")
  Our own runs allow the same check without a model of the noise (#see("optimizers-splits")).
  Testing half of an optimizer's seeds against its other half, the test on checkpoints raises an alarm in #real.checkpoints of the splits, and the test on runs in #real.runs.
]

#fig("optimizers-alarms")
#tab("optimizers-splits")

== Limits

All runs of a task share one split of the data, so the intervals cover the luck of the seed and not that of the sample.
A tuning budget of #design.trials trials#if design.tuning-seeds == 1 [, with one seed each,] does not find the best setting and can pick a worse one than it began with; each trial moves the rate and the perturbation together.
That a noisy optimizer is equivalent to the plain one holds at the strengths that we tried, and may mean only that its noise was weak.
The rate falls to zero along a cosine, which makes late checkpoints resemble each other and favours the finding that SetA and SetB are alike.
#if run-scale != "full" [
  At this scale the runs are short and the models small.
  #if ours and fact("optimizers-underfit") [
    They end far from fitting their data, with median training errors of #fact("optimizers-training-errors").
    SetA and SetB would part once a network overfits, and these runs say little about that stage.
  ]
  #if run-scale == "laptop" [Checkpoints are scored on fixed samples of at most #design.monitor examples, and only the final weights on the whole of each set.]
  SAM is designed for long training of large networks, and half as many steps cost it more here than they would there.
]
