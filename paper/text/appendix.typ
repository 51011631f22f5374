#import "floats.typ": *

#counter(heading).update(0)
#set heading(numbering: "A.1", supplement: [Appendix])

= Assumptions, errata and provenance <choices>

In the tables that follow, brackets hold 95% intervals, and a dash marks what was not printed, not run or undefined.
`make report` also writes every table as CSV and LaTeX, and every figure as SVG.
#if saved.missing != () [*These results lack:* #saved.missing.dedup().join("; "). The tables and figures that need them are absent.]

#let originals = saved.items.values().map(it => it.covers).filter(covers => covers != "").dedup()
*The papers' own tables and figures.* The library ships what they print, as `flatspeed.published()`.
We lack the second paper's main text, with its Tables 1–4 and Figures 1–9. The rest are here:
#originals.map(covers => [#covers in #saved.items.keys().filter(name => item(name).covers == covers).map(see).join(", ", last: " and ")]).join("; ").

#the-rest("methods")

= The first paper: tables and figures <first>

#the-rest("first_paper", "rate", "recovery", "size", "unfinished", "curves")

= The second paper: tables and figures <second>

#the-rest("functions", "optimizers", "p_values", "second_paper")

#context assert(saved.items.keys().all(name => name in placed.get()), message: "a notebook's chapter has no place in appendix.typ")
