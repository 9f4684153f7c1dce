package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/modrev-kv/modrev/integration/etcdtest"
	"github.com/modrev-kv/modrev/store"
)

func TestDemoLeavesAClusterAsItFoundIt(t *testing.T) {
	cfg := etcdtest.New(t).Config()
	s, err := store.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer func() { _ = s.Close() }()
	_, err = s.OptimisticPut(t.Context(), "/modrev-demo-bystander", nil, 0, store.PutOptions{})
	require.NoError(t, err)

	var out strings.Builder
	require.NoError(t, run(t.Context(), cfg.Endpoints[0], &out))
	assert.Regexp(t, `(?s)stored 3000.*lost a conflict.*retried.*1000 of 1000.*counted 1000.*expired.*deleted 3000`, out.String())
	left, err := s.Count(t.Context(), "", store.CountOptions{})
	require.NoError(t, err)
	assert.EqualValues(t, 1, left)
}
