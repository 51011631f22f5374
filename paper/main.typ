#import "sheet.typ": *
#import "style.typ": style
#import "matter.typ": claims, index
#show: style
#let chapters = fact("chapters")

#claims

#if "flatness" in chapters { include "chapters/flatness.typ" }
#if "functions" in chapters { include "chapters/functions.typ" }
#if "optimizers" in chapters {
  include "chapters/optimizers.typ"
  include "chapters/intervention.typ"
}

#bibliography("references.bib", title: [References], style: "springer-basic-author-date")

#tab("assumptions")
#tab("provenance")
#index
#appendix-items
#check-all-placed
