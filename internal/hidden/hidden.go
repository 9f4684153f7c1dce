// Package hidden lets a public type hold something that the library's other packages
// can reach, and users cannot. The type embeds a Field under an unexported alias.
package hidden

// Field holds a T, and has no exported name for the embedding type to inherit.
type Field[T any] struct{ value T }

func (f *Field[T]) field() *T { return &f.value }

// Of returns the Field that owner embeds.
func Of[T any](owner interface{ field() *T }) *T { return owner.field() }
