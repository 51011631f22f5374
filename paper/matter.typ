// The two tables that refer to other tables, and so are set here and not by `tab`.
#import "sheet.typ": *

#let verdict(word) = {
  let (sign, colour) = (
    "supported": (sym.checkmark, rgb("#005a8c")),
    "contradicted": (sym.times, rgb("#a84400")),
    "undecided": ([?], luma(70)),
    "not run": (sym.dash.en, luma(110)),
  ).at(word)
  text(fill: colour, weight: "bold")[#sign~#word]
}

#let paper-names = ("1": [Paper 1: flatness and training speed], "2": [Paper 2: optimizers as populations])

#let claim-row(claim) = (
  [#claim.claim#if claim.see != none and has(claim.see) [ (#see(claim.see))]],
  claim.printed,
  [#claim.rows#if claim.rows_verdict != none [ \ #verdict(claim.rows_verdict)]],
  claim.measured,
  verdict(claim.verdict),
).map(body => table.cell(breakable: false, body))

#let claims = if has("claims") {
  let rows = for (number, title) in paper-names {
    let own = sheet.claims.filter(claim => str(claim.paper) == number)
    if own.len() > 0 { (table.header(level: 2, light, table.cell(colspan: 5, fill: luma(243), emph(title))),) }
    for claim in own { (faint, ..claim-row(claim)) }
  }
  tabular("claims", long: true, table(
    columns: (1.45fr, 0.8fr, 1.2fr, 1.3fr, auto),
    align: left,
    inset: 0.4em,
    stroke: none,
    table.header(heavy, [*Claim*], [*Printed*], [*From the printed rows*], [*Measured here*], [*Verdict at \ #run-scale scale*]),
    ..rows,
    heavy,
  ))
}

#let index = figure(
  kind: table,
  caption: [Every table and figure of the two papers, and ours that stand for it. The first paper has no figures; the two groups of its Appendix B are in the same tables as the rest.],
  {
    set text(size: 8.5pt)
    set par(justify: false)
    let row(entry) = (str(entry.paper), entry.original, [#entry.ours.map(see).join(", ") #emph(entry.note)])
    table(
      columns: (auto, auto, 1fr),
      align: left,
      inset: (x: 0.6em, y: 0.3em),
      stroke: none,
      table.header(heavy, [*Paper*], [*Original*], [*Here*], light),
      ..fact("index").map(row).flatten(),
      heavy,
    )
  },
)
