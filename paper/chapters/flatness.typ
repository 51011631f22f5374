#import "../sheet.typ": *
#let setup = fact("flatness-setup")
#let ours = has("flatness-counts")
#let finding(name, source) = fact("flatness-findings").at(name).at(source)
#let or-none(groups) = if groups == "" [no group] else [#groups]

// What one body of evidence says about a claim that some quantity is positive.
#let shows(name, source, yes, no, open) = {
  let found = finding(name, source)
  [#by-verdict(found.verdict, yes, no, open) (#found.text)]
}

= Does flatness explain why fast learners generalise? <flatness>

== The question

A network whose training loss falls quickly tends to generalise better than one whose loss falls slowly @lyle2020 @ru2020.
So does a network at a flat minimum, where its weights can be disturbed at little cost @hochreiter1997 @keskar2017.
#cite(<jiang2021>, form: "prose") ask whether these are one fact: perhaps flatness causes both the speed and the generalisation.
They train 270 networks on CIFAR-10 @krizhevsky2009 and print a row for each.
That lets us examine their conclusions twice, by analysing those rows again and by training networks of our own.

== Method

*Groups.* The control group trains residual networks without normalisation by SGD, using SkipInit @de2020.
Each of five other groups changes one thing.
_Augmentation_ crops each image at random and flips it#if run-scale == "demo" [\; digits are not flipped].
_Logit averaging_ takes the mean output over #setup.views such views @nabarro2021.
_SGLD_ adds Langevin noise to each step @welling2011.
_MLP_ has no convolutions, and _ResNet_ has batch normalisation @he2016 @ioffe2015.

*Grid.* At #run-scale scale a group has #setup.runs networks, trained on #setup.data: depths #setup.depth, widths #setup.width, and rates #setup.lr.
A run ends when its training loss reaches #setup.stop_loss, or at a cap on epochs, which is #setup.epochs for the control.
The paper leaves the networks' exact form and most of the optimizer open. Our networks follow #cite(<dziugaite2020>, form: "prose"), and #see("assumptions") lists every choice.

*Speed.* Let $R_t$ be the training loss after epoch $t$, for $t = 0, dots, T - 1$. Three sums measure speed, and smaller is faster:
$ "SOTL" = sum_(t=0)^(T-1) R_t, quad quad "SOTL-E" = sum_(t=T-#setup.last)^(T-1) R_t, quad quad "TSE-EMA" = sum_(t=0)^(T-1) #setup.decay^t R_t. $
SOTL-E covers the whole of a shorter run. Like the paper, we use TSE-EMA wherever one number has to stand for speed.

*Flatness.* Let $e(sigma)$ be the expected training error when independent Gaussian noise of standard deviation $sigma$ is added to every weight.
Two measures read that curve @mcallester1999 @neu2021, and smaller is flatter:
$ "PAC-Bayes sharpness" = 1 slash sup { sigma^2 : e(sigma) <= #setup.threshold }, quad quad "value sensitivity" = e(0.1). $
Both are estimated by sampling the noise. Sharpness stands for flatness unless we say otherwise.

*Statistics.* The _gap_ is training accuracy minus test accuracy.
A measure predicts it if the two rank a group's networks alike, which Kendall's $tau$ scores from $-1$ to $1$.
We use $tau_b$, which allows for ties, with a jackknife interval.
A measure can also score well merely by tracking one hyperparameter. Two statistics of #cite(<jiang2020>, form: "prose") guard against that.
The granulated $tau$ averages over lines of the grid on which a single hyperparameter varies.
The normalised conditional mutual information (NCMI) asks how much the order of a pair's measures says about the order of its gaps, once some hyperparameters are known.

== Do the printed statistics follow from the printed rows?

#let tau-error = fact("flatness-tau-error")
#let ncmi-error = fact("flatness-ncmi-error")
Of the 6 mean accuracies, #fact("flatness-means-equal") come out to the printed digit (#see("flatness-overview")).
The #tau-error.count printed values of $tau$ differ from ours by #tau-error.mean on average, and by #tau-error.most at most (#tau-error.group, #tau-error.measure).
Some difference is to be expected, because rounding to three decimals ties many rows.
The paper does not define its NCMI in full. Our reconstruction takes each pair of runs once, in the order of the table, among runs that share one hyperparameter.
It differs from the #ncmi-error.count printed values by #ncmi-error.mean on average, and by #ncmi-error.most at most (#ncmi-error.group, #ncmi-error.measure).
As it depends on the order of the rows, we use the original definition everywhere else.
#see("flatness-errata") lists what cannot be right as printed.

#tab("flatness-errata")

== What we trained

#if fact("flatness-missing") != "" { not-run[#fact("flatness-missing")] }
#if fact("flatness-partial") != "" { notice[*Partly run:* #fact("flatness-partial"). What is said of these groups holds for the runs that are done.] }

#if ours [
  #let counts = fact("flatness-counts")
  Of the #counts.runs networks of our main grid, #counts.converged reached the target loss, #counts.at("cut off") were cut off at their cap and #counts.diverged diverged (#see("flatness-curves")).
  The number that ended above #setup.unfinished training error is #counts.unfinished.
  Runs that were cut off stay in the analysis, as in the paper; a run that diverged has no gap and no measures.
  #for case in fact("flatness-undefined") [
    #case.measure is undefined for #case.runs of the runs (#case.groups), because #case.reason.
  ]
  #if fact("flatness-undefined") == () [All five measures are defined for every run that did not diverge.] else [
    A correlation leaves such runs out, and the tables give the number that remain.
  ]
  #let collapsed = fact("flatness-collapsed")
  #if collapsed.runs > 0 [
    Of the runs that did not diverge, #collapsed.runs (#collapsed.groups) ended at chance, under #collapsed.accuracy test accuracy. They stay in, with a gap near zero.
  ]

  #if fact("flatness-unfitted") != "" {
    notice[
      *Not every group fitted its training set.* The cap on epochs came far too early for these, whose training errors are in brackets: #fact("flatness-unfitted").
      There the gap mostly tells how far a run got, and a slower run has a smaller gap for that reason alone.
      The tables and figures keep these groups. The verdicts and the lists of groups in the text do not draw on them.
    ]
  }
]

#tab("flatness-overview")
#fig("flatness-curves")

#if has("flatness-ceiling") [
  #let ceiling = fact("flatness-ceiling")
  *How much is there to predict?* We trained the control grid with #ceiling.seeds seeds.
  Between the gaps of two seeds, $tau$ is #ceiling.text, on average over the pairs of seeds.
  #if ceiling.note != "" [(Note: #ceiling.note.)]
  We call this the _ceiling_: it is how well the gap predicts itself, and so the score that a measure should be held against.
  It is no strict bound, since a measure can be less noisy than a second run.
  #if ceiling.verdict == "supported" [
    Its interval lies above zero, so the settings do order the gaps.
  ] else [
    *Its interval does not lie above zero.* At this scale the order of the gaps may be chance, so a weak correlation below says little about the measure.
  ]
] else if ours {
  not-run[further seeds of the control grid, whose agreement would show how far the gaps can be predicted at all]
}

== Which measures predict the gap?

#see("flatness-tau") and #see("flatness-ncmi") complete the paper's three tables to every measure in every group, and #see("flatness-tau-plot") draws the intervals.
We call a link _established_ when its interval excludes zero; unless we say otherwise, it is positive.
#let control(source) = [
  #shows("speed", source, [faster runs have smaller gaps], [faster runs have larger gaps], [no link between speed and gap is established]),
  #shows("flat", source, [flatter minima have smaller gaps], [flatter minima have larger gaps], [no link between flatness and gap is established]), and
  #shows("both", source, [faster runs are flatter], [faster runs are sharper], [no link between speed and flatness is established]).
]
In the printed control group (#see("flatness-gap")), #control("Recomputed")
#if fact("flatness-control") [In ours, #control("Here")]
#if has("flatness-ceiling") [The ceiling for the first two is #fact("flatness-ceiling").text.]

#let predicts(source) = {
  let groups = fact("flatness-predicts").at(source)
  let sides(measure) = {
    let reversed = fact("flatness-reversed").at(source).at(measure)
    [above zero for #or-none(groups.at(measure))#if reversed != "" [, and below zero for #reversed]]
  }
  [speed's interval lies #sides("tse_ema")\; that of flatness lies #sides("pac_bayes_sharpness")]
}
Over all six groups of the printed rows, #predicts("Recomputed").
#if ours [Among the groups that we trained, #predicts("Here").]

#fig("flatness-tau-plot")
#tab("flatness-tau")
#fig("flatness-gap")
#tab("flatness-ncmi")
#place.flush()

#let along(source) = {
  let found = fact("flatness-along").at(source)
  [#found.depth along depth, #found.width along width and #found.rate along the rate, and mean test accuracy goes from #found.shallow in the shallowest networks to #found.deep in the deepest]
}
*Which setting carries the link?* A correlation over the whole grid mixes three effects, which need not agree.
#see("flatness-axes") takes them apart; we added it after seeing our control group.
In the printed control group, $tau$ of speed and gap is #along("Recomputed").
#if fact("flatness-control") [In ours it is #along("Here").]

#tab("flatness-axes")

#if ours [
  *Second readings.* The paper's flatness measures can each be read in two ways, and #see("flatness-readings") gives both.
  The threshold of sharpness may apply to the rise in error, which is defined for every network.
  Sensitivity may be the loss under noise of standard deviation 0.01, where the paper's equation has the error under a variance of 0.01.
  #if has("flatness-noise") [#see("flatness-noise") shows where on the curve $e(sigma)$ these readings fall.]
  #if has("flatness-views") [Under logit averaging the gap itself has two readings (#see("flatness-views")).]
]

#tab("flatness-readings")
#tab("flatness-views")
#fig("flatness-noise")

== What does each change do?

Every group repeats the control's grid, so each run has a partner with the same depth, width, rate and seed.
#see("flatness-matched") and #see("flatness-matched-plot") compare the partners.
If flatness drives generalisation, a change that shrinks the gap should also flatten the minimum, and the first and the last of the table's three counts should be high together.
#let helped(source) = {
  let groups = fact("flatness-helped").at(source)
  if groups.values().all(names => names == "") [the smaller gap holds for no group that fitted its training set] else [
    both hold for #or-none(groups.flatter), and the smaller gap alone for #or-none(groups.at("not flatter"))]
}
Say that an effect holds if the exact interval of its share of the settings lies above one half.
In the printed rows, #helped("Recomputed").
#if "Here" in fact("flatness-helped") [In our runs, #helped("Here").]

#tab("flatness-matched")
#fig("flatness-matched-plot")

== Two questions that the paper does not ask

#let asked = fact("flatness-questions")
#let augmentation = fact("flatness-augmentation")
*Do unfinished runs hide the link?* The paper finds no link between speed and gap under augmentation, and suggests a shift between the training and the test images as the reason.
There is a plainer candidate. A slow run that is cut off has not yet fitted its training set, and that alone makes its gap small.
The printed rows give the training error away, as 100% minus the test accuracy minus the gap.
Under augmentation, #augmentation.unfinished of the #augmentation.runs networks end above #setup.unfinished.
Over all of them, $tau$ of speed and gap is #augmentation.at("all runs"), and over the finished ones it is #augmentation.at("finished runs").
Against the test error, which involves no training accuracy and needs no selection of runs, it is #augmentation.at("test error").

#let hidden(source) = or-none(asked.at(source).hidden)
#see("flatness-unfinished") asks the same of every group.
In the printed rows, leaving out the unfinished runs establishes a link that was not established before in #hidden("Recomputed").
#if ours [In our runs that happens in #hidden("Here").]
The finished runs are a selection, however, and cover only part of the grid.

#tab("flatness-unfinished")

*Is the link still there at equal flatness?* That speed, flatness and gap correlate in pairs does not show that flatness connects the other two.
If it does, speed should say nothing further about the gap among networks that are equally flat.
#see("flatness-fixed") tests this with Spearman's partial correlation.
#let readings(source) = {
  let groups = asked.at(source)
  let parts = (
    ("link remains", [a link remains at equal sharpness for]),
    ("link lost", [one is established alone, but not at equal sharpness, for]),
    ("no link shown", [no positive link is established, alone or at equal sharpness, for]),
  )
  parts.filter(((case, _)) => groups.at(case) != "").map(((case, words)) => [#words #groups.at(case)]).join([; ])
}
In the printed rows, #readings("Recomputed").
#if ours [In our runs, #readings("Here").]
The printed rows of logit averaging call for care: they imply training errors of #fact("flatness-implied-error"), so their gap is probably not defined as in the other groups.

#tab("flatness-fixed")

== How early can runs be ranked?

#if has("flatness-early") [
  #let summary = fact("flatness-early-summary")
  #let means(target) = [#summary.at(target).sum.join(", ", last: " and ") for the sum, against #summary.at(target).latest.join(", ", last: " and ") for the latest loss]
  #let error = summary.at("final test error")
  Speed is of most use if it can be read before training ends.
  We rank each group's runs after 5%, 10% and 25% of its median training length, once by the sum of the losses so far and once by the latest loss alone (#see("flatness-early-plot"), #see("flatness-early")).
  Against the final ranking by SOTL, the mean $tau$ over our groups is #means("final SOTL").
  That comparison is partly circular, as the early losses are terms of the final sum.
  Against the final test error it is #means("final test error").
  There, the interval of the difference favours the sum in #error.better of #error.cases cases, and the latest loss in #error.worse.
  Being the better of the two is not yet being useful: the sum's own interval lies above zero in #error.right of the cases, and below zero in #error.reversed.
] else { not-run[the ranking of runs from the start of their training] }

#fig("flatness-early-plot")

== The paper's own rows at full size

#if has("flatness-full") [
  #let full = fact("flatness-full")
  The most direct check is to repeat the printed rows on all of CIFAR-10. The paper gives no batch size, initialisation or scaling of the pixels.
  For the MLP we chose these to fit #full.calibration printed rows (#see("assumptions")), and judge on the others.
  We trained #full.runs of the group's #full.planned networks (#see("flatness-full-plot"), #see("flatness-full-runs")).
  They meet #full.met of #full.targets targets for agreement with print (#see("flatness-targets")).
  #if has("flatness-full-seeds") [
    #let again = fact("flatness-full-seeds")
    To see how much of a difference is chance, #again.runs more runs repeat some rows on other seeds.
    On average they differ from our first seed by #again.seeds-accuracy points of accuracy and #again.seeds-speed% of TSE-EMA, and from print by #again.print-accuracy points and #again.print-speed%.
  ] else [Each run has one seed, so we cannot say how much of a difference is chance.]
] else [
  These results hold no run of the MLP's group at the paper's size.
]
#if has("flatness-ladder") [#see("flatness-ladder") asks the paper's three questions of the MLP's grid at each size of training set that we have run.]
#if has("flatness-rows") [#see("flatness-rows") has the single rows that were asked for.]
We have not identified the paper's convolutional networks, so ours may differ from them at any scale.

#if has("flatness-full") or has("flatness-rows") [
  The printed measures are not in the units of their equations, so we convert ours.
  Sharpness becomes $sqrt(1 slash ("50,000" sigma))$, and TSE-EMA is multiplied by $1 - #setup.decay$.
  We inferred these units from the sizes of the printed numbers. They change no ranking.
]

#fig("flatness-full-plot")
#tab("flatness-targets")
#tab("flatness-ladder")
#tab("flatness-rows")

== Limits of this study

- Every correlation rests on one seed for each setting.#if has("flatness-ceiling") [ The ceiling was measured in the control group only, and may differ in the others.]
- The intervals treat a grid's networks as a sample. They are a fixed set that shares hyperparameters and one test set, so an interval does not cover other grids or other data.
- A partial correlation holds fixed only what was measured. Noise or rounding in the sharpness leaves some flatness uncontrolled, which favours a remaining link. Nor is a lost link proof of a cause: one hyperparameter can move speed, flatness and gap together.
- The paper gives no temperature for SGLD, and what SGLD does depends on it. Our verdicts on that group hold for the one that we chose.
- Both flatness measures change when a network's layers are rescaled, although its function does not @dinh2017. Comparisons between architectures deserve the least trust.
- Our networks and optimizer settings are a reconstruction. Where our runs and the printed rows disagree, the cause may lie there#if run-scale != "full" [, or in our smaller scale].
