#import "../sheet.typ": *

= Making a network flatter on purpose <intervention>

== The question

The first paper's evidence is correlational.
Even if flat networks are the fast ones across depths, widths and rates, anything that changes both would produce the same pattern.
The second paper's optimizers offer an experiment that neither paper runs.
SAM is built to find flat minima @foret2021, and noise is often credited with leaving sharp ones @keskar2017.
If flatness is the common cause of speed and of generalisation, then an optimizer that flattens a network should also shorten its training and narrow its gap.

== Method

At the base setting, each run under SAM or noise has a twin under the plain optimizer, with the same initial weights, stream of batches, rate and number of gradient evaluations.
We set the optimizer ourselves, so whatever differs systematically between twins is its effect.
SAM gets only half as many steps from that budget, which alone would leave it slower and less fitted.
On each main model we therefore add _SAM (equal steps)_, which has twice the budget and sees exactly its twin's batches.
That arm was added once we had seen the others at demo scale.
We compare four outcomes.

*Sharpness* is $1 slash sigma^2$, where $sigma$ is the standard deviation of Gaussian noise on the trained weights that raises the training error by 0.1.
This is PAC-Bayes sharpness with its threshold placed above the network's own error, so that it exists for runs that have not fitted their data.
*Speed* is SOTL, the sum of the training loss over the checkpoints, of which twins have equally many.
The *gap* is training accuracy minus test accuracy; with several labels, an example is right only if all of them are.
The *test score* is there because a gap can also shrink by fitting the training set worse.

Each outcome is tested on paired seeds, with Holm's correction over the optimizers.
A change is _established_ if it survives that correction. One that does not may still be real.

#if not has("intervention-tally") { not-run[every task of the optimizer study] } else [
  #let tally = fact("intervention-tally")
  #let (all, flat) = (tally.all, tally.flatter)
  #let some(number) = if number == 0 [none] else [#number]
  == Results

  #see("intervention-effects") gives the effects, #see("intervention-map") plots them, and #see("intervention-levels") has the values themselves, for the tuned runs too.

  *Did the intervention take hold?*
  Of #tally.cases combinations of task, model and optimizer, #some(flat.flatter) ended flatter than the plain twin and #some(all.sharper) sharper.
  #if tally.unmeasured > 0 [For #tally.unmeasured, too few runs have a sharpness to tell.]
  #if flat.flatter == 0 [
    So at these strengths and this scale, the experiment cannot say what flattening does.
    That is no evidence against a role for flatness: the lever did not measurably move it.
  ] else [
    The network was flatter #tally.which.
    Noise of a fixed size disturbs large weights less, so a network can look flatter merely by growing @dinh2017.
    The weights' norm rose in #some(flat.at("larger weights")) of the flatter cases.
    A second measure, the loss under noise of standard deviation 0.01, fell in #some(flat.at("less sensitive")) and rose in #some(flat.at("more sensitive"))\; it includes the training loss itself.
    #if flat.at("fits worse") > 0 [

      *Flatter, or less fitted?* In #flat.at("fits worse") of the #flat.flatter flatter cases the network also has a higher training error.
      Noise cannot push the error past chance, so the nearer a network already is to chance, the more noise it takes to add 0.1: such a network can read as flatter merely for having learnt less.
    ]

    *Was the flatter network faster?*
    It was faster in #some(flat.faster) of those cases and slower in #some(flat.slower).
    #if flat.faster == 0 and flat.slower > 0 [
      Flatness obtained in this way does not bring speed with it.
    ] else if flat.faster > 0 and flat.slower == 0 [
      That is the direction that a common cause predicts.
    ] else [
      No consistent direction is established.
    ]

    *Did it generalise better?*
    The gap narrowed in #some(flat.at("smaller gap")) and widened in #some(flat.at("larger gap")).
    The test score rose in #some(flat.at("better score")) and fell in #some(flat.at("worse score")).
    #if flat.at("better score") == 0 [
      So no flatter network is shown to predict better.
    ] else if flat.at("worse score") == 0 [
      Where flattening measurably changed the score, it helped.
    ] else [
      Flattening can come with either result.
    ]
  ]

  #if all.sharper > 0 [
    *The other direction.* A common cause also predicts that a network made sharper is slower and has a larger gap.
    Of the sharper cases, training was slower in #some(tally.sharper.slower) and faster in #some(tally.sharper.faster)\; the gap widened in #some(tally.sharper.at("larger gap")) and narrowed in #some(tally.sharper.at("smaller gap")).
    This is weak evidence, since the measure also depends on how far along a run is.
  ]

  *SAM, step for step.* This is the cleanest comparison, because only the direction of each step differs.
  #let (cases, all: sam) = fact("intervention-equal-steps")
  Of #cases #if cases == 1 [task] else [tasks], the network ended flatter on #some(sam.flatter) and sharper on #some(sam.sharper).
  It trained faster on #some(sam.faster) and slower on #some(sam.slower)\; its gap narrowed on #some(sam.at("smaller gap")) and widened on #some(sam.at("larger gap"))\; its test score rose on #some(sam.at("better score")) and fell on #some(sam.at("worse score")).

  *Over all cases,* flatter or not, training was faster in #some(all.faster) and slower in #some(all.slower), and the test score was better in #some(all.at("better score")) and worse in #some(all.at("worse score")).

  #tab("intervention-effects")
  #fig("intervention-map")
]

== Limits

We intervene on the optimizer and not on flatness itself, and an optimizer changes more than one thing.
Noise raises the training loss directly, and SAM descends a different loss from the one whose speed we measure.
A flatter and slower network therefore shows that flatness is not sufficient for speed. It does not show that flatness plays no part.
Sharpness is measured only at the end of training, in one parameterisation, and on a small sample of noise draws, whose error widens the intervals.
#if has("intervention-precision") [The median standard error of one run's sharpness is #fact("intervention-precision").]
