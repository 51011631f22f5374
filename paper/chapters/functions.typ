#import "../sheet.typ": *

#let setting = fact("functions-setting")

= Ten optimizers on six functions <functions>

The second paper @inan2024 asks us to judge an optimizer by the population of solutions that it finds, and not by a single
run. It begins with functions of two variables, where every minimum can be drawn and every end-point named. The share of
trajectories that end at each minimum is what it calls the optimizer's _stationary distribution_.

== Method

We have only that paper's supplement, which prints two of its algorithms and none of its settings. What follows is our
reconstruction, and the table of assumptions lists each choice.

_Gradient descent_ (GD) is the baseline. _Noise in the gradient_ (NiG) adds a random vector from a ball to every
gradient. _Noise in the model_ (NiM) adds one to the point itself at fixed intervals, in the spirit of perturbed gradient
descent @jin2017. _Sharpness-aware minimisation_ (SAM) @foret2021 takes its gradient a distance $rho$ uphill. _Basin
hopping_ @wales1997 alternates either kind of noise with a local descent and then judges the result: it keeps every
finite one (BH), only a lower one (MBH), or a rise of $delta$ with probability $e^(-delta slash alpha)$ (MpBH). That makes
ten optimizers. They are the same code that trains networks in the next chapter.

Each runs from the same #setting.starts random starts on each function of #see("functions-contours"), at rate #setting.lr
and for #setting.budget gradient evaluations, so SAM takes half as many steps as the others. Basin hopping reports the
best point that it saw, and the others their last. Each but GD first tries #setting.rungs strengths on
#setting.tuning-starts other starts, and keeps the one that finds a global minimum most often.

A noisy optimizer stops wherever its last kick left it, and SAM circles its minimum. So we name an end-point by its
_basin_: the minimum to which a noiseless descent leads from it. That descent is no part of the budget, and beside each
share we count the trajectories that were still _unsettled_ without it. The supplement calls every end-point away from its
listed minima "Else". We split that in three: a minimum that is not listed, a valley that has no minimum, and divergence.

#fig("functions-contours")

#if not has("functions-found") [#not-run[The study of the six functions]] else [
  #let found = fact("functions-found")
  #let alike = fact("functions-alike")
  #let flat = fact("functions-flat")
  #let printed = fact("functions-printed")

  == Where the trajectories end

  #see("functions-shares") shows the distributions and #see("functions-ends") some of the end-points.
  #see("functions-gains") sets each optimizer against GD. #see("functions-distributions") has every share with its
  interval, and the tables after it give each minimum. Of the starts, these end in a global minimum's basin:

  #for each in found.functions [
    - *#each.name:* #each.gd under GD, and #each.best at best.
      #if each.more != "" [More than under GD: #each.more.]
      #if each.fewer != "" [Fewer: #each.fewer.]
      #if each.more == "" and each.fewer == "" [No optimizer is shown to differ from GD.]
  ]

  Two functions say little here. All of Himmelblau's minima are global, and Rosenbrock's function has only one basin, so on
  those a trajectory can miss only by diverging.

  #tab("functions-gains")
  #fig("functions-shares")
  #fig("functions-ends")

  == Beside the printed table

  #see("functions-table-five") sets the supplement's Table 5 beside ours. For GD, #alike.gd rows are alike. That is no
  confirmation: the rate, the budget and the domains were chosen so that GD's settled end-points fit those rows, and other
  choices would fit too. The other optimizers were not fitted to the table, and there #alike.others rows are alike.
  #if alike.overfull != "" [Some printed rows cannot be distributions at all, since they sum to #alike.overfull.]

  In the printed table, noise, SAM and basin hopping gain on GD. Our mean gains, in percentage points and paired by start,
  are as follows. For noise and SAM: #fact("functions-gain").noise. For basin hopping: #fact("functions-gain").hopping.

  #tab("functions-table-five")

  == Do noise and SAM prefer flat minima?

  A common account of these optimizers is that they are shaken out of sharp minima and stay in flat ones.
  #see("functions-curvature") plots each minimum's share against its curvature, the top eigenvalue of the Hessian. The
  camels cannot test that account, because their minima differ in depth as well. Himmelblau's are equally deep, with
  curvatures from #flat.range. There we ran each optimizer at three strengths, and compared the minimum of its basin with
  the one that GD reaches from the same start
  (#see("functions-flatter")).

  We credit an optimizer with a preference if some strength shows one and none shows the opposite. By that rule,
  *#flat.answer*. At the greatest strengths the mean curvature,
  which is #flat.mean for GD, changes by: #flat.largest. Read these beside the column "Moved": a disturbance
  that takes few trajectories to another basin has little room to show a preference.

  #fig("functions-curvature")
  #tab("functions-flatter")

  == Algorithms 10 and 11 as printed

  The supplement's pseudocode perturbs the current point, descends from there, and compares the result with the
  _perturbed_ point. A descent with a stable rate ends no higher than it began, so the comparison is decided beforehand. The
  pseudocode also keeps the perturbation after a rejection, and advances its clock only on an acceptance, so a search that
  always returns NaN would never end. We compare with the point from before the perturbation, return to it on a
  rejection, and charge every hop.

  #see("functions-as-printed") runs both comparisons. As printed, #printed.perturbed hops are
  rejected#if printed.inert [: the temperature has no effect, and the Metropolis variants are plain basin hopping]. With
  ours, #printed.incumbent are. At $alpha$ = #printed.temperature, NiM-MpBH reaches Rastrigin's global minimum from
  #printed.perturbed-global of the starts as printed and from #printed.incumbent-global with our comparison. We have not
  seen the authors' code, which may differ from their pseudocode.

  #tab("functions-as-printed")

  == Limits

  The intervals cover the randomness of the starts and of the noise, and not our choice of settings, which matters far
  more: a disagreement with the printed table shows that the supplement does not determine its numbers, not that they are wrong.
  Tuning chose the strongest setting on offer in #found.strongest cases, where a stronger one might do better still. The
  answer on flatness rests on four minima of one function, whose basins differ in size and position as well as in
  curvature. Two dimensions say little about a network's millions.
]
