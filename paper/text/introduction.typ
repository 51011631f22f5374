#import "floats.typ": *
