package object

import (
	"encoding/json"
	"slices"
)

// A list's items have no names, and a caller may move, change, add and remove them
// in one write. This file works out which new item each old one has become, and
// says so when the evidence does not settle that.

// none stands for no item, and several for more than one.
const none, several = -1, -2

// keyNames are the members by which an item is commonly known, in order of trust.
var keyNames = []string{"uid", "id", "name", "key"}

// pairing matches the items of a list as the type saw it to those of the new list.
type pairing struct {
	seen, next   []item
	oldOf, newOf []int // for each item of next and of seen, its partner or none
}

// item is a list item in the forms in which it is compared.
type item struct {
	text   string
	traits map[string]string // the text of each member that is not zero, by its folded name
}

func newItem(value any) item {
	members, _ := value.(document)
	it := item{text: textOf(value), traits: map[string]string{}}
	for name, member := range members {
		if !isZero(member) {
			it.traits[fold(name)] = textOf(member)
		}
	}
	return it
}

func textOf(value any) string {
	data, _ := json.Marshal(value) // it was JSON a moment ago
	return string(data)
}

// pairItems returns, for each item of next, its position in seen or none. doubtful
// has the positions in seen of the items that may have been either removed or changed.
func pairItems(stored, seen, next []any) (partners, doubtful []int) {
	p := pairing{oldOf: slices.Repeat([]int{none}, len(next)), newOf: slices.Repeat([]int{none}, len(seen))}
	for _, value := range seen {
		p.seen = append(p.seen, newItem(value))
	}
	for _, value := range next {
		p.next = append(p.next, newItem(value))
	}
	doubtful = p.pairEqual(stored)
	for _, name := range keyNames {
		p.pairByTraits(func(trait string) bool { return trait == name })
	}
	p.pairByTraits(func(string) bool { return true })
	p.pairLast()
	return p.oldOf, append(doubtful, p.unexplained()...)
}

func (p *pairing) pair(i, j int) { p.newOf[i], p.oldOf[j] = j, i }

// pairEqual pairs the items that have not changed. Where several look the same to
// the type, and fewer are left, it returns them unless it is plain which are left.
func (p *pairing) pairEqual(stored []any) (doubtful []int) {
	olds, news := map[string][]int{}, map[string][]int{}
	for i, it := range p.seen {
		olds[it.text] = append(olds[it.text], i)
	}
	for j, it := range p.next {
		news[it.text] = append(news[it.text], j)
	}
	for text, left := range news {
		alike := olds[text]
		if len(left) < len(alike) {
			if len(p.seen) == len(p.next) && !slices.ContainsFunc(left, func(j int) bool { return p.seen[j].text != text }) {
				alike = left // they have stayed in their places
			} else if slices.ContainsFunc(alike, func(i int) bool { return !equal(stored[i], stored[alike[0]]) }) {
				doubtful = append(doubtful, alike...)
			}
		}
		for n := range min(len(alike), len(left)) {
			p.pair(alike[n], left[n])
		}
	}
	slices.Sort(doubtful)
	return doubtful
}

// pairByTraits pairs two items if they have a member that no other item has, and
// no such member ties either of them to a third.
func (p *pairing) pairByTraits(counts func(name string) bool) {
	olds, news := holders(p.seen), holders(p.next)
	suitors, suited := slices.Repeat([]int{none}, len(p.seen)), slices.Repeat([]int{none}, len(p.next))
	for trait, i := range olds {
		if j, shared := news[trait]; shared && counts(trait[0]) && i >= 0 && j >= 0 && p.newOf[i] == none && p.oldOf[j] == none {
			suitors[i], suited[j] = merged(suitors[i], j), merged(suited[j], i)
		}
	}
	for i, j := range suitors {
		if j >= 0 && suited[j] == i && !p.renamed(i, j) {
			p.pair(i, j)
		}
	}
}

// holders returns the position of the item that has each name and value, or several.
func holders(items []item) map[[2]string]int {
	found := map[[2]string]int{}
	for i, it := range items {
		for name, text := range it.traits {
			if _, taken := found[[2]string{name, text}]; taken {
				found[[2]string{name, text}] = several
			} else {
				found[[2]string{name, text}] = i
			}
		}
	}
	return found
}

func merged(known, position int) int {
	if known == none || known == position {
		return position
	}
	return several
}

// pairLast pairs the one old and the one new item that are left, if the new one
// looks like the old one changed in its place.
func (p *pairing) pairLast() {
	olds, news := unpaired(p.newOf), unpaired(p.oldOf)
	if len(olds) != 1 || len(news) != 1 || !p.samePlace(olds[0], news[0]) || p.renamed(olds[0], news[0]) {
		return
	}
	old, next := p.seen[olds[0]], p.next[news[0]]
	alike := len(old.traits) == 0 || len(next.traits) == 0
	for name, text := range old.traits {
		alike = alike || next.traits[name] == text
	}
	if alike {
		p.pair(olds[0], news[0])
	}
}

// unexplained returns the old items that have no partner, and might have become one
// of the new items that have none. The others were plainly removed.
func (p *pairing) unexplained() (doubtful []int) {
	news, places, oldGaps, newGaps := unpaired(p.oldOf), map[[2]int]bool{}, p.oldGaps(), gaps(p.oldOf)
	var added []item
	for _, j := range news {
		added, places[newGaps[j]] = append(added, p.next[j]), true
	}
	inAdded, inSeen := holders(added), holders(p.seen)
	for _, i := range unpaired(p.newOf) {
		traits := p.seen[i].traits
		named := slices.ContainsFunc(keyNames, func(name string) bool { return traits[name] != "" })
		possible := !named && len(traits) < 2 || i < len(p.next) && p.oldOf[i] == none || places[oldGaps[i]]
		for name, text := range traits {
			_, shared := inAdded[[2]string{name, text}]
			possible = possible || shared && (!named || inSeen[[2]string{name, text}] == i)
		}
		if possible && len(news) > 0 {
			doubtful = append(doubtful, i)
		}
	}
	return doubtful
}

func unpaired(partners []int) (positions []int) {
	for position, partner := range partners {
		if partner == none {
			positions = append(positions, position)
		}
	}
	return positions
}

// renamed reports whether two items differ in the first member that names them.
func (p *pairing) renamed(i, j int) bool {
	for _, name := range keyNames {
		if old, next := p.seen[i].traits[name], p.next[j].traits[name]; old != "" && next != "" {
			return old != next
		}
	}
	return false
}

// samePlace reports whether the new item j stands where the old item i did.
func (p *pairing) samePlace(i, j int) bool { return i == j || p.oldGaps()[i] == gaps(p.oldOf)[j] }

func (p *pairing) oldGaps() [][2]int {
	positions := slices.Clone(p.newOf)
	for i, j := range positions {
		if j != none {
			positions[i] = i
		}
	}
	return gaps(positions)
}

// gaps takes the old position of each item of a list that has a partner. For each item,
// it returns those of the nearest such items before and after it, or none.
func gaps(positions []int) [][2]int {
	around, before, after := make([][2]int, len(positions)), none, none
	for k := range positions {
		back := len(positions) - 1 - k
		around[k][0], around[back][1] = before, after
		if positions[k] != none {
			before = positions[k]
		}
		if positions[back] != none {
			after = positions[back]
		}
	}
	return around
}
