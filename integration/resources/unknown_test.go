package resources

import (
	"cmp"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/big"
	random "math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/structured-merge-diff/v6/typed"

	"github.com/modrev-kv/modrev/integration/internal/rig"
	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/resource"
)

// These tests write through a type that is narrower than what is stored.

const webKey = "/registry/pods/default/web"

type container struct {
	Name  string `json:"name,omitempty"`
	Image string `json:"image,omitempty"`
	Port  int    `json:"port,omitempty"`
}

type narrow struct {
	Image  string               `json:"image"`
	Spec   container            `json:"spec,omitzero"`
	Extra  *container           `json:"extra,omitempty"`
	ByName map[string]container `json:"byName,omitempty"`
	List   []container          `json:"list,omitempty"`
}

func TestWritesKeepWhatTheTypeLacks(t *testing.T) {
	_, s := rig.Start(t)
	pods := rig.Collection[narrow](t, s, "pods")
	writes := map[string]func(func(*narrow)) error{
		"Modify": func(change func(*narrow)) error { return rig.Modify(t, s, change) },
		"Update": func(change func(*narrow)) error {
			object, _ := pods.Get(t.Context(), rig.Web)
			change(&object.Value)
			return rig.Second(pods.Update(t.Context(), object, rig.Plainly))
		},
		"Tx": func(change func(*narrow)) error {
			return rig.Second(rig.Transact(t, s, func(tx *store.Tx) error {
				object, _ := pods.In(tx).Get(rig.Web)
				change(&object.Value)
				return rig.Second(pods.In(tx).Update(object, rig.Plainly))
			}))
		},
	}
	const abc = `{"list":[{"name":"a","port":1,"z":1},{"name":"b","port":2,"z":2},{"name":"c","port":3,"z":3}]}`
	for _, c := range []struct {
		stored string
		change func(*narrow)
		want   string // the object, or the path at which the write is refused
	}{
		{`{"image":"a","zone":"x","n":18446744073709551615}`, func(p *narrow) { p.Image = "b" }, `{"image":"b","n":18446744073709551615,"zone":"x"}`},
		{`{ "zone":"x", "spec":{"z":1} }`, func(*narrow) {}, `{ "zone":"x", "spec":{"z":1} }`},
		{`{"spec":{"z":1}}`, func(p *narrow) { p.Spec.Port = 1 }, `{"spec":{"port":1,"z":1}}`},
		{`{"spec":{"port":1,"z":1},"extra":{"z":1}}`, func(p *narrow) { p.Spec.Port, p.Extra = 0, nil }, `{"spec":{"z":1}}`},
		{
			`{"byName":{"a":{"z":1},"b":{"z":2}}}`, func(p *narrow) { p.ByName = map[string]container{"b": {Port: 1}} },
			`{"byName":{"b":{"port":1,"z":2}}}`,
		},
		{
			abc, func(p *narrow) {
				p.List = []container{{Name: "c", Port: 1}, {Name: "a", Port: 3}, {Name: "d", Port: 4}}
			},
			`{"list":[{"name":"c","port":1,"z":3},{"name":"a","port":3,"z":1},{"name":"d","port":4}]}`,
		},
		{abc, func(p *narrow) { p.List = p.List[2:] }, `{"list":[{"name":"c","port":3,"z":3}]}`},
		{abc, func(p *narrow) { p.List[1].Name = "x" }, `"list[1]"`},
		{abc, func(p *narrow) { p.List = []container{{Name: "x", Port: 9}, p.List[2]} }, `"list[0]"`},
		{abc, func(p *narrow) { p.List[1] = container{Name: "x", Port: 9} }, `"list[1]"`},
		{`{"list":[{"port":1,"z":1},{"port":1,"z":2}]}`, func(p *narrow) { p.List = p.List[1:] }, `"list[0]"`},
		{`{"list":[{"port":1,"z":1},{"port":1,"z":1}]}`, func(p *narrow) { p.List = p.List[1:] }, `{"list":[{"port":1,"z":1}]}`},
		{`{"list":[{"port":1,"z":1},{"port":1,"z":2}]}`, func(p *narrow) { p.List[0].Image = "i" }, `{"list":[{"image":"i","port":1,"z":1},{"port":1,"z":2}]}`},
		{`{"z":1,"list":[{"port":1},{"port":2}]}`, func(p *narrow) { p.List = []container{{Port: 3}} }, `{"list":[{"port":3}],"z":1}`},
	} {
		for verb, write := range writes {
			revision := rig.Set(t, s, webKey, c.stored)
			err, kv := write(c.change), rig.Get(t, s, webKey)
			if c.want[0] == '"' {
				require.ErrorIs(t, err, store.ErrInvalid, c.stored)
				require.ErrorContains(t, err, c.want)
			} else {
				require.NoError(t, err, c.stored)
				assert.Equal(t, c.want, string(kv.Value), verb)
			}
			assert.Equal(t, err != nil || c.want == c.stored, kv.ModRevision == revision, "%s of %s", verb, c.stored)
		}
	}
	require.NoError(t, rig.Second(pods.MergePatch(t.Context(), rig.Web, []byte(`{"z":null}`), rig.Plainly)))
	assert.JSONEq(t, `{"list":[{"port":3}]}`, string(rig.Get(t, s, webKey).Value))

	rig.Set(t, s, webKey, `[{"name":"a","z":1},{"name":"b","z":2}]`)
	require.NoError(t, rig.Modify(t, s, func(list *[]container) { slices.Reverse(*list) }))
	assert.JSONEq(t, `[{"name":"b","z":2},{"name":"a","z":1}]`, string(rig.Get(t, s, webKey).Value))
}

// renamed reads its field under an old name too, which wins.
type renamed struct {
	Image string `json:"image,omitempty"`
}

func (r *renamed) UnmarshalJSON(data []byte) error {
	var both struct{ Image, Img string }
	err := json.Unmarshal(data, &both)
	r.Image = cmp.Or(both.Img, both.Image)
	return err
}

func TestFieldThatTheTypeReadsUnderAnOldNameIsNotUnknown(t *testing.T) {
	_, s := rig.Start(t)
	rig.Set(t, s, webKey, `[{"img":"a","spec":{}}]`)
	require.NoError(t, rig.Modify(t, s, func(r *[]renamed) { (*r)[0].Image = "" }))
	assert.JSONEq(t, `[{"spec":{}}]`, string(rig.Get(t, s, webKey).Value))
	rig.Set(t, s, webKey, `{"img":"a","zone":"x"}`)
	require.NoError(t, rig.Modify(t, s, func(r *renamed) { r.Image = "b" }))
	assert.JSONEq(t, `{"image":"b","zone":"x"}`, string(rig.Get(t, s, webKey).Value))
}

// sortedSet writes its items in the order of their names.
type sortedSet []container

func (s sortedSet) MarshalJSON() ([]byte, error) {
	return json.Marshal(slices.SortedFunc(slices.Values(s), func(a, b container) int { return cmp.Compare(a.Name, b.Name) }))
}

// legacy reads a password in plain text too, and writes it sealed.
type legacy struct {
	Password sealed `json:"-"`
}

func (l legacy) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]sealed{"box": l.Password})
}

func (l *legacy) UnmarshalJSON(data []byte) error {
	var both struct{ Box, Password sealed }
	err := json.Unmarshal(data, &both)
	l.Password = cmp.Or(both.Box, both.Password)
	return err
}

type unusual struct {
	Set  sortedSet `json:"set,omitempty"`
	Spec struct {
		Replicas *int `json:"replicas,omitempty"`
	} `json:"spec,omitzero"`
	Renamed renamed                  `json:"renamed,omitzero"`
	Legacy  *legacy                  `json:"legacy,omitempty"`
	Keys    []struct{ Token sealed } `json:"keys,omitempty"`
	Pair    [2]int                   `json:"pair,omitzero"`
}

func TestTypesWithCodeOfTheirOwnLoseNothing(t *testing.T) {
	_, s := rig.Start(t)
	for _, c := range []struct {
		stored string
		change func(*unusual)
		want   string
	}{
		{`{"set":[{"name":"b","z":2},{"name":"a","z":1}]}`, func(u *unusual) { u.Set[0].Port = 1 }, `{"set":[{"name":"a","z":1},{"name":"b","port":1,"z":2}]}`},
		{`{"spec":{"z":1}}`, func(u *unusual) { u.Spec.Replicas = new(0) }, `{"spec":{"replicas":0,"z":1}}`},
		{`{"renamed":{"img":"a"},"set":[{"name":"a","z":1}]}`, func(u *unusual) { u.Renamed.Image = "" }, `{"set":[{"name":"a","z":1}]}`},
		{`{"keys":[{"Token":"n:61","z":1}],"pair":[1,2,3]}`, func(u *unusual) { u.Pair[0] = 9 }, `{"keys":[{"Token":"n:61","z":1}],"pair":[9,2,3]}`},
	} {
		rig.Set(t, s, webKey, c.stored)
		require.NoError(t, rig.Modify(t, s, c.change))
		assert.JSONEq(t, c.want, string(rig.Get(t, s, webKey).Value))
	}
	rig.Set(t, s, webKey, `{"legacy":{"password":"hunter2"},"set":[{"name":"b"},{"name":"c"}]}`)
	require.NoError(t, rig.Modify(t, s, func(u *unusual) { u.Legacy.Password = "new" }))
	assert.NotContains(t, string(rig.Get(t, s, webKey).Value), "hunter2")
	patched, err := rig.Collection[unusual](t, s, "pods").JSONPatch(t.Context(), rig.Web, []byte(`[{"op":"add","path":"/set/-","value":{"name":"a"}}]`), rig.Plainly)
	require.NoError(t, err)
	assert.ElementsMatch(t, sortedSet{{Name: "a"}, {Name: "b"}, {Name: "c"}}, patched.Value.Set)
}

// tree is what an older build knows, and wideTree what a newer one stores.
type tree struct {
	Name  string           `json:"name"`
	Size  int              `json:"size,omitempty"`
	Named map[string]*tree `json:"named,omitempty"`
	List  []*tree          `json:"list,omitempty"`
}

type wideTree struct {
	Name  string               `json:"name"`
	Size  int                  `json:"size,omitempty"`
	Zone  int                  `json:"zone,omitempty"`
	Named map[string]*wideTree `json:"named,omitempty"`
	List  []*wideTree          `json:"list,omitempty"`
}

func growTree(r *random.Rand, depth int) *wideTree {
	w := &wideTree{Name: fmt.Sprint(r.Int()), Size: r.IntN(3), Zone: r.IntN(1000), Named: map[string]*wideTree{}}
	for i := range r.IntN(2*depth + 1) {
		w.List, w.Named[fmt.Sprint(i%2)] = append(w.List, growTree(r, depth-1)), growTree(r, depth-1)
	}
	return w
}

// editAlike makes the same random changes to both.
func editAlike(r *random.Rand, n *tree, w *wideTree) {
	if r.IntN(3) == 0 {
		n.Size = r.IntN(3)
		w.Size = n.Size
	}
	for _, name := range slices.Sorted(maps.Keys(n.Named)) {
		if editAlike(r, n.Named[name], w.Named[name]); r.IntN(8) == 0 {
			delete(n.Named, name)
			delete(w.Named, name)
		}
	}
	for i := range n.List {
		editAlike(r, n.List[i], w.List[i])
	}
	switch i, j := r.IntN(len(n.List)+1), r.IntN(len(n.List)+1); {
	case r.IntN(4) == 0:
		name := fmt.Sprint(r.Int())
		n.List, w.List = slices.Insert(n.List, i, &tree{Name: name}), slices.Insert(w.List, i, &wideTree{Name: name})
	case max(i, j) < len(n.List):
		n.List[i], n.List[j], w.List[i], w.List[j] = n.List[j], n.List[i], w.List[j], w.List[i]
	}
	if i := r.IntN(4*len(n.List) + 1); i < len(n.List) {
		n.List, w.List = slices.Delete(n.List, i, i+1), slices.Delete(w.List, i, i+1)
	}
}

func TestWriteThroughANarrowerTypeLosesNoField(t *testing.T) {
	_, s := rig.Start(t)
	refused, runs := 0, rig.Bulk(500)
	for seed := range runs {
		r := random.New(random.NewPCG(20, uint64(seed)))
		wide := growTree(r, 2)
		before, _ := json.Marshal(wide)
		rig.Set(t, s, webKey, string(before))
		err := rig.Modify(t, s, func(n *tree) { editAlike(r, n, wide) })
		want, _ := json.Marshal(wide)
		if err != nil {
			require.ErrorIs(t, err, store.ErrInvalid)
			want, refused = before, refused+1
		}
		require.JSONEq(t, string(want), string(rig.Get(t, s, webKey).Value), "seed %d", seed)
	}
	assert.Less(t, refused, runs/8, "only an item that is removed as another is added can be in doubt")
}

type kubernetesObject struct {
	APIVersion string `json:"apiVersion,omitempty"`
	Kind       string `json:"kind,omitempty"`
	Metadata   struct {
		Name            string `json:"name,omitempty"`
		UID             string `json:"uid,omitempty"`
		ResourceVersion string `json:"resourceVersion,omitempty"`
	} `json:"metadata"`
	Image string `json:"image"`
}

func TestUpdateKeepsTheIdentityOfAKubernetesObject(t *testing.T) {
	_, s := rig.Start(t)
	const stored = `{"apiVersion":"v1","kind":"Pod","metadata":{"name":"web","uid":"u"},"image":"a"}`
	var value kubernetesObject
	require.NoError(t, json.Unmarshal([]byte(stored), &value))
	value.Metadata.ResourceVersion = "9"
	created, err := rig.Collection[kubernetesObject](t, s, "pods").Create(t.Context(), rig.Web, value, rig.Plainly)
	require.NoError(t, err)
	for _, change := range []func(*kubernetesObject){
		func(o *kubernetesObject) { o.Metadata.UID = "other" },
		func(o *kubernetesObject) { o.Metadata.Name = "other" },
		func(o *kubernetesObject) { o.Kind = "Other" },
	} {
		require.ErrorIs(t, rig.Modify(t, s, change), store.ErrInvalid)
	}
	require.NoError(t, rig.Modify(t, s, func(o *kubernetesObject) { o.Metadata.ResourceVersion = "2" }))
	assert.Equal(t, created.Revision, rig.Get(t, s, webKey).ModRevision)
	require.NoError(t, rig.Modify(t, s, func(o *kubernetesObject) { *o = kubernetesObject{Image: "b"} }))
	assert.JSONEq(t, strings.Replace(stored, `"a"`, `"b"`, 1), string(rig.Get(t, s, webKey).Value))
}

// sealed stores itself differently each time, and also reads plain text.
type sealed string

func (s sealed) MarshalJSON() ([]byte, error) {
	return json.Marshal(fmt.Sprintf("%s:%x", rand.Text(), string(s)))
}

func (s *sealed) UnmarshalJSON(data []byte) error {
	err := json.Unmarshal(data, (*string)(s))
	if _, hidden, found := strings.Cut(string(*s), ":"); found {
		plain, _ := hex.DecodeString(hidden)
		*s = sealed(plain)
	}
	return err
}

// envelope stores its password under another name.
type envelope struct{ password sealed }

func (e envelope) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]sealed{"box": e.password})
}

func (e *envelope) UnmarshalJSON(data []byte) error {
	var both struct{ Box, Plain sealed }
	err := json.Unmarshal(data, &both)
	e.password = cmp.Or(both.Plain, both.Box)
	return err
}

func TestPatchDoesNotGetPastAFieldThatEncryptsItself(t *testing.T) {
	c, s := rig.Start(t)
	type secrets struct {
		One    sealed
		Many   map[string][]sealed
		Nested envelope
	}
	pods, ctx := rig.Collection[secrets](t, s, "pods"), t.Context()
	require.NoError(t, rig.Second(pods.Create(ctx, rig.Web, secrets{}, rig.Plainly)))
	require.NoError(t, rig.Second(pods.MergePatch(ctx, rig.Web, []byte(`{"one":"hunter2","Nested":{"zone":"x"}}`), rig.Plainly)))
	require.NoError(t, rig.Second(pods.JSONPatch(ctx, rig.Web, []byte(`[{"op":"add","path":"/Many","value":{"a":["hunter2"]}}]`), rig.Plainly)))
	applied, err := pods.Apply(ctx, rig.Web, []byte(`{"Many":{"b":["hunter2"]}}`), resource.ApplyOptions{Manager: "m"})
	require.NoError(t, err)
	assert.Equal(t, secrets{One: "hunter2", Many: map[string][]sealed{"a": {"hunter2"}, "b": {"hunter2"}}}, applied.Value)
	for _, name := range []string{"plain", "password"} {
		require.ErrorIs(t, rig.Second(pods.MergePatch(ctx, rig.Web, fmt.Appendf(nil, `{"Nested":{%q:"hunter2"}}`, name), rig.Plainly)), store.ErrInvalid)
	}
	require.NoError(t, rig.Modify(t, s, func(*secrets) {}))
	require.NoError(t, rig.Second(pods.MergePatch(ctx, rig.Web, []byte(`{"one":"hunter2"}`), rig.Plainly)))
	assert.Equal(t, applied.Revision, rig.Get(t, s, webKey).ModRevision)
	require.NoError(t, rig.Modify(t, s, func(s *secrets) { s.One = "" }))
	assert.Contains(t, string(rig.Get(t, s, webKey).Value), `"zone":"x"`)
	assert.NotContains(t, fmt.Sprint(rig.EtcdEvents(t, c, "/registry/")), "hunter2")
}

func TestLargeNumbersFitASchema(t *testing.T) {
	_, s := rig.Start(t)
	parser, err := typed.NewParser(`types: [{name: t, map: {fields: [{name: U, type: {scalar: numeric}}, {name: B, type: {scalar: numeric}}]}}]`)
	require.NoError(t, err)
	type numbers struct {
		U uint64
		B *big.Int
	}
	pods, err := resource.New(s, resource.Config[numbers]{Root: "/registry", Resource: "pods", Schema: new(parser.Type("t"))})
	require.NoError(t, err)
	apply := func(manager, configuration string) error {
		return rig.Second(pods.Apply(t.Context(), rig.Web, []byte(configuration), resource.ApplyOptions{Manager: manager}))
	}
	require.NoError(t, apply("a", `{"U":18446744073709551615,"B":1000000000000000000000000000001}`))
	require.ErrorIs(t, apply("b", `{"U":18446744073709551614}`), resource.ErrConflict)
	require.ErrorContains(t, apply("a", `{"U":"1"}`), "wrong type")
	got, err := pods.Modify(t.Context(), rig.Web, func(n *numbers) error { n.U--; return nil }, rig.Plainly)
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprint(uint64(math.MaxUint64-1), " 1000000000000000000000000000001"), fmt.Sprint(got.Value.U, got.Value.B))
}
