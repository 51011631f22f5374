// The look of the paper.
#let style(body) = {
  set page(paper: "a4", margin: (x: 22.4mm, y: 24mm), numbering: "1")
  set text(font: "Libertinus Serif", size: 10.5pt, lang: "en", region: "gb")
  set par(justify: true, leading: 0.6em, spacing: 0.95em)
  set heading(numbering: "1.1")
  show heading: set block(above: 1.5em, below: 0.8em)
  show heading.where(level: 1): set text(size: 13pt)
  show heading.where(level: 2): set text(size: 11pt)
  show raw: set text(size: 0.95em)
  show ref: set text(fill: rgb("#0b4a78"))
  show figure: set block(above: 1.4em, below: 1.4em)
  show figure.where(kind: table): set figure.caption(position: top)
  show figure.caption: it => block(width: 100%, sticky: it.position == top, above: 0pt, below: 0pt, {
    set align(left)
    set text(size: 9pt)
    set par(justify: true, leading: 0.5em)
    [*#it.supplement #context it.counter.display(it.numbering).* #it.body]
  })
  body
}
