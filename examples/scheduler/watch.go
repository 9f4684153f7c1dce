package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"

	"github.com/modrev-kv/modrev/store"
	"github.com/modrev-kv/modrev/store/mirror"
	"github.com/modrev-kv/modrev/store/resource"
)

// watchJobs serves GET /?node=N&after=R: the changes to a node's jobs after revision R, or
// without R its present jobs first. A whole revision is one JSON value, so a client whose
// connection breaks has all of it or none, and resumes after the last that it decoded. A
// line for each event would lose the rest of a revision, such as a tenant's deletion.
func (c cluster) watchJobs(w http.ResponseWriter, r *http.Request) {
	after, err := strconv.ParseUint(cmp.Or(r.FormValue("after"), "0"), 10, 63)
	if err != nil {
		http.Error(w, "after is not a revision", http.StatusBadRequest)
		return
	}
	name, began := r.FormValue("node"), false
	onNode := func(j resource.Object[job]) bool { return j.Value.Node == name }
	for changes, err := range c.jobView.Watch(r.Context(), mirror.WatchOptions[job]{AfterRevision: int64(after), Filter: onNode}) {
		if errors.Is(err, store.ErrCompacted) && !began {
			http.Error(w, "watch again from the present", http.StatusGone)
		}
		if began = true; err != nil || json.NewEncoder(w).Encode(changes) != nil || http.NewResponseController(w).Flush() != nil {
			return
		}
	}
}
