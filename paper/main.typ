// The manuscript. `make report` writes sheet.json and the figures beside a copy of it, and compiles that copy.
#import "sheet.typ": *
#import "style.typ": style
#set document(title: "Flatness, training speed and noisy optimizers", author: "The flatspeed authors", date: none)
#show: style

#include "front.typ"

#let chapters = fact("chapters")
#if "flatness" in chapters { include "chapters/flatness.typ" }
#if "functions" in chapters {
  pagebreak(weak: true)
  include "chapters/functions.typ"
}
#if "optimizers" in chapters {
  pagebreak(weak: true)
  include "chapters/optimizers.typ"
  include "chapters/intervention.typ"
}

#include "back.typ"
#check-all-placed
