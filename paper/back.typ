// General limits, references and the appendices.
#import "sheet.typ": *
#import "matter.typ": index

= What this paper cannot show <limits>

#if run-scale == "demo" [
  Our networks were trained on digits, so nothing about them carries over to the papers' tasks.
] else if run-scale == "laptop" [
  Our networks and training sets are smaller than the papers', and an effect can appear, vanish or reverse with size.
]
An undecided verdict means that the evidence is too weak, and not that the effect is absent.
We rebuilt both studies from their descriptions, without the authors' code, and for the second without its main text.
A disagreement can therefore come from one of our choices (@choices) as well as from a fault in a paper.
The printed rows are rounded and have one seed each, and our analysis of them was chosen after we had seen them.

#{
  set text(size: 9pt)
  set par(spacing: 0.7em)
  bibliography("references.bib", title: [References], style: "springer-basic-author-date")
}

#counter(heading).update(0)
#set heading(numbering: "A.1", supplement: [Appendix])

= Assumptions <choices>

#tab("assumptions")

= Provenance

`make paper` trains what is missing and builds this paper. `make report` builds it from the saved results alone.
Both write the tables as CSV and LaTeX files too, and the figures as SVG.
#if not has("provenance") [No results have been saved at #run-scale scale.]

#tab("provenance")

= Where to find the papers' tables and figures

The library ships the printed tables: `flatspeed.published()` returns the first paper's 270 rows, and its other tables by name.

#index

#if sheet.items.values().any(item => item.appendix) [
  = Further tables and figures

  #appendix-items
]
