// Tables and figures. Every string from a notebook is set as plain text.
#import "saved.typ": *

#let placed = state("placed", ())
#let anchor(name) = label("saved:" + name)

// "Table 7" or "Figure 2".
#let see(name) = ref(anchor(name))

#let heavy = table.hline(stroke: 0.7pt)
#let light = table.hline(stroke: 0.4pt)
#let faint = table.hline(stroke: 0.3pt + luma(190))

// Neighbours such as "Printed: K" and "Printed: τ" share a heading above them.
#let header(headings, sides) = {
  let parts = headings.map(heading => ("", ..heading.split(": ")).slice(-2))
  let spans = ()
  for (top, _) in parts {
    if spans != () and spans.last().first() == top { spans.last().last() += 1 } else { spans.push((top, 1)) }
  }
  let upper = spans.map(((top, width)) => table.cell(colspan: width, align: center + bottom, if top != "" {
    strong(top)
    place(bottom, dy: 0.3em, line(length: 100%, stroke: 0.3pt))
  }))
  let lower = parts.zip(sides).map((((_, own), side)) => table.cell(align: side + bottom, strong(own)))
  table.header(heavy, ..if spans.any(((top, _)) => top != "") { upper }, ..lower, light)
}

#let cells(item, stacked: false) = {
  let texts = item.rows.map(row => row.values().map(cell => cell.text))
  let longest = range(item.headings.len()).map(x => calc.max(..texts.map(row => row.at(x).clusters().len())))
  let sides = item.right.map(each => if each { right } else { left })
  let repeats(y) = y > 0 and texts.at(y).first() == texts.at(y - 1).first()
  let ruled = range(texts.len()).any(repeats) or stacked
  let shown(words) = if stacked and words.ends-with("]") [#short(words) \ #text(0.88em, fill: luma(70), words.split(" ").last())] else { words }
  table(
    columns: longest.map(length => if length > 45 { calc.sqrt(length) * 1fr } else { auto }),
    align: (x, _) => sides.at(x),
    inset: (x: 0.5em, y: 0.3em),
    stroke: none,
    header(if stacked { item.headings.map(each => each.replace(regex("^([^:]*) and ([^:]*)$"), it => it.captures.join(" and\n"))) } else { item.headings }, sides),
    ..for (y, row) in texts.enumerate() {
      if ruled and y > 0 and not repeats(y) { (faint,) }
      (if repeats(y) { "" } else { row.first() }, ..row.slice(1)).map(words => table.cell(breakable: false, shown(words)))
    },
    heavy,
  )
}

// In a table that is too wide the type shrinks a little, or else each interval moves under its estimate.
#let fitted(item) = layout(page => {
  let room(stacked) = 0.99 * page.width / measure(cells(item, stacked: stacked)).width
  let prose = item.rows.any(row => row.values().any(cell => cell.text.clusters().len() > 45))
  let stacked = not prose and room(false) < 0.86
  set text(size: 1em * if prose { 1 } else { calc.min(1, room(stacked)) })
  cells(item, stacked: stacked)
})

// A claim's settings and evidence, each with its verdict. In the main text, tasks that share a verdict share a line.
#let evidence(settings) = {
  if not saved.findings or not settings.any(row => row.setting.text.ends-with(", tuned")) {
    return settings.map(row => ([#if row.setting.text != "" { emph(row.setting.text + ": ") }#row.ours.text], row.by_us.text))
  }
  for word in settings.map(row => row.by_us.text).dedup() {
    let own = settings.filter(row => row.by_us.text == word).map(row => row.setting.text.split(", "))
    let names = own.map(((task, how)) => if own.filter(each => each.first() == task).len() > 1 { task } else { task + " (" + how + ")" })
    ((emph(names.dedup().join(", ")), word),)
  }
}

#let claims(item) = {
  let marked(word) = text(weight: "bold", word, fill: if word == "holds" { rgb("#005a8c") } else if word in ("undecided", "not tested") { luma(95) } else { rgb("#a84400") })
  let sides = (left,) * 5
  table(
    columns: (2.2fr, 1.35fr, 5.7em, 2.4fr, 5.7em),
    align: left,
    inset: (x: 0.4em, y: 0.28em),
    stroke: none,
    header(("Claim", "By its own numbers: Evidence", "By its own numbers: Verdict", "By our runs: Setting and evidence", "By our runs: Verdict"), sides),
    ..for (paper, title) in ("1": [Flatness and training speed], "2": [Optimizers as populations]) {
      (table.header(level: 2, table.cell(colspan: 5, fill: luma(240), emph[Paper #paper: #title])),)
      for claim in rows("claims", paper).map(row => row.claim.text).dedup() {
        let settings = rows("claims", paper, claim)
        let theirs = (claim, settings.first().printed.text, marked(settings.first().by_print.text))
        let lines = evidence(settings)
        (faint, ..theirs.map(table.cell.with(rowspan: lines.len(), breakable: false)))
        for (ours, word) in lines { (ours, marked(word)).map(table.cell.with(breakable: false)) }
      }
    },
    heavy,
  )
}

// A figure or a table floats, unless it stays `here`. There a long table breaks across pages. No float interrupts the claims.
#let show-saved(name, here: false) = {
  let it = item(name)
  let long = here and it.at("rows", default: ()).len() > 12
  let caption = [#it.caption #emph(it.source)]
  if name == "claims" { place.flush() }
  placed.update(names => (..names, name))
  show figure: set block(breakable: long)
  if "rows" in it {
    let body = {
      set text(size: if here { 7.8pt } else { 8.5pt }, hyphenate: false)
      set par(justify: false, leading: 0.4em)
      if name == "claims" { claims(it) } else { fitted(it) }
    }
    [#figure(body, caption: caption, kind: table, placement: if not here { auto })#anchor(name)]
  } else {
    [#figure(image("figures/" + name + ".svg", width: 100%), caption: caption, placement: if not here { auto })#anchor(name)]
  }
}

// All that these notebooks saved and neither the text nor counterparts.typ shows, so that nothing is left out in silence.
// The figures float, since a tall one would otherwise leave half a page empty.
#let the-rest(..chapters) = context for (name, it) in saved.items {
  if it.chapter in chapters.pos() and name not in placed.get() and it.stands_for == none { show-saved(name, here: "rows" in it) }
}
