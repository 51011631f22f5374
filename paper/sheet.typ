// The manuscript's view of sheet.json, which `flatspeed.report` writes. Every string in it is set as plain text.
#let sheet = json("sheet.json")
#let run-scale = sheet.scale

// Whether the chapters wrote a fact, a table or a figure of this name.
#let has(name) = name in sheet.facts or name in sheet.items

#let fact(name) = {
  assert(name in sheet.facts, message: "no chapter computed the fact " + name)
  sheet.facts.at(name)
}

#let anchor(name) = label("sheet:" + name)

// "Table 7" or "Figure 2".
#let see(name) = {
  assert(name in sheet.items, message: "no chapter wrote the table or figure " + name)
  ref(anchor(name))
}

#let notice(body) = block(width: 100%, inset: 8pt, fill: luma(243), stroke: (left: 2pt + luma(110)), body)
#let not-run(what) = notice[*Not run at #run-scale scale:* #what. This paper draws no conclusion there.]

#let captioned(name, body, ..options) = {
  let item = sheet.items.at(name)
  [#figure(body, caption: [#item.caption #emph(item.source)], ..options)#anchor(name)]
}

#let heavy = table.hline(stroke: 0.7pt)
#let light = table.hline(stroke: 0.4pt)
#let faint = table.hline(stroke: 0.3pt + luma(190))

#let spanning(spans) = spans.map(span => table.cell(colspan: span.width, align: center + bottom, {
  strong(span.title)
  if span.title != "" { place(bottom, dy: 0.35em, line(length: 100%, stroke: 0.3pt)) }
}))

// The same table, narrower: each value of its first column heads its rows.
#let folded(item) = {
  let spans = item.spans.enumerate().map(((index, span)) => span + (width: span.width - int(index == 0)))
  let rest = for key in ("shares", "numeric", "headings") { ((key): item.at(key).slice(1)) }
  item + rest + (spans: spans.filter(span => span.width > 0), rows: item.rows.map(row => row.slice(1)), titles: item.rows.map(array.first))
}

// The same table with its wordy columns left empty: what it needs of the page before those get their shares.
#let without-prose(item) = {
  let blank(row) = row.zip(item.shares).map(((body, share)) => if share > 0 { "" } else { body })
  item + (shares: item.shares.map(_ => 0), headings: blank(item.headings), rows: item.rows.map(blank))
}

#let cells(item) = {
  let prose = item.shares.sum() > 0
  // The first column under each spanning header stands a little apart.
  let firsts = item.spans.fold((0,), (starts, span) => starts + (starts.last() + span.width,)).slice(1)
  table(
    columns: item.shares.map(share => if share > 0 { share * 1fr } else { auto }),
    align: (x, y) => if item.numeric.at(x) { right } else { left },
    inset: (x, y) => (left: if x in firsts { 1.1em } else { 0.45em }, right: 0.45em, y: if prose { 0.45em } else { 0.33em }),
    stroke: none,
    table.header(heavy, ..spanning(item.spans), ..item.headings.map(each => table.cell(align: bottom, strong(each))), light),
    ..for (index, row) in item.rows.enumerate() {
      if index in item.starts or prose and index > 0 { (faint,) }
      let title = item.at("titles", default: ()).at(index, default: "")
      if title != "" { (table.header(level: 2, table.cell(colspan: row.len(), align: left, fill: luma(243), emph(title))),) }
      row.map(body => table.cell(breakable: false, body))
    },
    heavy,
  )
}

// A table in small type. Only a long one may break across pages.
#let tabular(name, body, long: false, floats: false) = {
  show figure: set block(breakable: long)
  captioned(name, kind: table, placement: if floats { auto }, {
    set text(size: 8.5pt, hyphenate: false)
    set par(justify: false, leading: 0.45em)
    body
  })
}

#let tab(name) = if name in sheet.items {
  let item = sheet.items.at(name)
  let prose = item.shares.sum() > 0
  let fitted = layout(page => {
    let fits(item) = 0.995 * page.width / measure(cells(without-prose(item))).width
    let shown = if fits(item) < if prose { 1.2 } else { 0.9 } and item.starts != () { folded(item) } else { item }
    set text(size: 1em * calc.min(1, fits(shown) / if prose { 1.2 } else { 1 }))
    cells(shown)
  })
  let long = item.rows.len() > if prose { 6 } else { 50 }
  tabular(name, fitted, long: long, floats: not (long or item.appendix or prose))
}

#let fig(name) = if name in sheet.items {
  captioned(name, image("figures/" + name + ".svg", width: 100%), kind: image, placement: if not sheet.items.at(name).appendix { top })
}

// All that the chapters sent to the appendix, in the order in which they wrote it.
#let appendix-items = for (name, item) in sheet.items {
  if item.appendix { if item.kind == "table" { tab(name) } else { fig(name) } }
}

// A result that was computed and left out would be a silent selection.
#let check-all-placed = context for name in sheet.items.keys() {
  assert(query(anchor(name)).len() == 1, message: "the manuscript must place " + name + " exactly once")
}

// The wording that fits a computed verdict.
#let by-verdict(verdict, supported, contradicted, otherwise) = (supported: supported, contradicted: contradicted).at(verdict, default: otherwise)
