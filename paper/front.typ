// Title, abstract and the opening section. Every outcome in them comes from the sheet.
#import "sheet.typ": *
#import "matter.typ": claims

#align(center)[
  #text(size: 19pt, weight: "bold")[Flatness, training speed and noisy optimizers] \
  #v(2pt)
  #text(size: 12.5pt)[Two studies of generalisation, analysed again and rerun at #run-scale scale] \
  #v(4pt)
  The flatspeed authors
]

#let first-study = if has("flatness-findings") {
  let findings = fact("flatness-findings")
  let link(source) = {
    let found = findings.speed.at(source)
    [#by-verdict(found.verdict, [faster training goes with a smaller generalisation gap], [faster training goes with a larger generalisation gap], [no link between training speed and the generalisation gap is established]) (#found.text)]
  }
  let explains(source) = by-verdict(
    findings.explains.at(source).verdict,
    [little of that link is left when flatness is held fixed],
    [a link remains when flatness is held fixed],
    [the role of flatness is undecided],
  )
  let augmentation = fact("flatness-augmentation")
  [
    In the first paper's own control group, #link("Recomputed"), and #explains("Recomputed").
    Under augmentation, where it reports no link, #augmentation.unfinished of its #augmentation.runs networks had not fitted their training set; over the others, speed and gap have τ~=~#augmentation.at("finished runs").
    #if fact("flatness-control") [
      In our control group on #fact("flatness-setup").data, #link("Here"), and #explains("Here").
      #let along = fact("flatness-along").Here
      Taken one setting at a time, that τ is #along.depth along depth, #along.width along width and #along.rate along the rate.
      #if has("flatness-ceiling") [Between the gaps of two seeds of that grid, τ is #fact("flatness-ceiling").text.]
    ] else [We have not trained its control group at this scale.]
    #if has("flatness-full") [
      #let full = fact("flatness-full")
      At the paper's own size, our #full.runs MLPs meet #full.met of #full.targets targets for agreement with its printed rows.
    ]
  ]
}

#let verdicts = fact("verdicts")
#pad(x: 9mm, y: 3mm)[
  #set text(size: 9.8pt)
  *Abstract.* Why does one network generalise better than another?
  One paper proposes that flat minima make networks both train fast and generalise well.
  Another compares noisy optimizers by the populations of models that they find.
  We analyse the printed results of both again, and rebuild their experiments.
  #first-study
  #for name in ("functions-summary", "optimizers-summary") { if has(name) [#fact(name) ] }
  #if has("optimizers-missing") and not has("optimizers-summary") [We have not run the second paper's real tasks.]
  Of #verdicts.values().sum() claims, our runs support #verdicts.supported, contradict #verdicts.contradicted and leave #verdicts.undecided undecided#if verdicts.at("not run") > 0 [; we have no runs for #verdicts.at("not run")].
]

#if run-scale == "demo" {
  notice[
    *This is the demonstration build.* Its networks are tiny and learn 8×8 images of digits in minutes.
    *Digits prove nothing about CIFAR-10* or about text: a verdict on our networks here shows that the code runs, and neither confirms nor refutes either paper.
    What is recomputed from the printed rows is the same at every scale.
  ]
} else if run-scale == "laptop" {
  notice[
    *This is a small-scale study.* It uses subsets of the papers' data and smaller networks.
    A verdict holds for these runs. It does not settle what happens at the papers' own size.
    #if has("flatness-full") [The MLPs of #see("flatness-full-runs") do have that size.]
  ]
}

= The claims and the evidence <claims>

The first paper is #cite(<jiang2021>, form: "prose"). The second is #cite(<inan2024>, form: "prose"), of which we have only the supplement.
Three kinds of number appear below, and every caption says which.
_Printed_ numbers are copied from a paper. _Recomputed_ numbers are our analysis of its printed rows. Numbers _measured here_ come from our own runs.
The program that typesets this paper computes every result and every verdict in it.

#if has("claims") [
  #see("claims") turns each claim into a quantity with a 95% interval, and one rule gives the verdict.
  A claim is _supported_ if the whole interval agrees with it, _contradicted_ if none of it does, and otherwise _undecided_ at this scale.
  A claim that something is absent needs a margin, since an interval that contains zero may just be wide.
  #if has("flatness-margins") [
    #let margins = fact("flatness-margins")
    For the first paper, _speed_ is TSE-EMA, _flatness_ is PAC-Bayes sharpness (@flatness), and _the link_ is a positive correlation between slow training and the gap from training to test accuracy.
    A correlation under #margins.tau is negligible, accuracies within #margins.accuracy point are equal, and a change helps if it does so at more than half of the settings.
    Flatness explains a link if the link is there and is negligible at equal sharpness.
    The claims are about networks that fit their training set, so where over #margins.unfinished of a group's runs are unfinished, its claims stay undecided whatever the interval; we added this rule after seeing our augmented runs.
  ]
  The rows are not corrected for their number, so about one interval in twenty may miss.
]

#claims
