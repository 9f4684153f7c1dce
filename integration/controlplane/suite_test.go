package controlplane

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"k8s.io/apiserver/pkg/features"
	"k8s.io/apiserver/pkg/storage"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/util/feature"
	gates "k8s.io/component-base/featuregate/testing"
)

// needOnlyAStorage run on what a server gets without a watch cache.
var needOnlyAStorage = []func(context.Context, *testing.T, storage.Interface){
	suite.RunSendInitialEventsBackwardCompatibility,
	suite.RunTestClusterScopedWatch,
	suite.RunTestConditionalDelete,
	suite.RunTestCreateWithKeyExist,
	suite.RunTestCreateWithTTL,
	suite.RunTestDelayedWatchDelivery,
	suite.RunTestDeleteTriggerWatch,
	suite.RunTestDeleteWithConflict,
	suite.RunTestDeleteWithSuggestion,
	suite.RunTestDeleteWithSuggestionAndConflict,
	suite.RunTestDeleteWithSuggestionOfDeletedObject,
	suite.RunTestGet,
	suite.RunTestGetListRecursivePrefix,
	suite.RunTestGuaranteedUpdateWithConflict,
	suite.RunTestGuaranteedUpdateWithSuggestionAndConflict,
	suite.RunTestGuaranteedUpdateWithTTL,
	suite.RunTestKeySchema,
	suite.RunTestListPaging,
	suite.RunTestNamespaceScopedList,
	suite.RunTestNamespaceScopedWatch,
	suite.RunTestPreconditionalDeleteWithOnlySuggestionPass,
	suite.RunTestPreconditionalDeleteWithSuggestion,
	suite.RunTestUnconditionalDelete,
	suite.RunTestValidateDeletionWithOnlySuggestionValid,
	suite.RunTestValidateDeletionWithSuggestion,
	suite.RunTestWatch,
	suite.RunTestWatchContextCancel,
	suite.RunTestWatchDeleteEventObjectHaveLatestRV,
	suite.RunTestWatchFromNonZero,
	suite.RunTestWatchInitializationSignal,
	suite.RunTestWatcherTimeout,
	suite.RunWatchListMatchSingle,
	suite.RunWatchSemanticInitialEventsExtended,
	suite.RunWatchSemantics,
}

var needATransformer = []func(context.Context, *testing.T, suite.InterfaceWithPrefixTransformer){
	suite.RunTestGuaranteedUpdateChecksStoredData,
	suite.RunTestListResourceVersionMatch,
	suite.RunTestTransformationFailure,
	suite.RunTestWatchError,
	suite.RunWatchErrorIsBlockingFurtherEvents,
}

var countCalls = []func(context.Context, *testing.T, storage.Interface, suite.CallsValidation){
	suite.RunTestListContinuation,
	suite.RunTestListContinuationWithFilter,
	suite.RunTestListPaginationRareObject,
}

type suiteTest func(context.Context, *testing.T, *harness)

var needMore = map[string]suiteTest{
	"RunTestCreate": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestCreate(ctx, t, h, h.checkKey)
	},
	"RunTestGuaranteedUpdate": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestGuaranteedUpdate(ctx, t, h, h.checkKey)
	},
	"RunTestList": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestList(ctx, t, h, h.compact, false, nil)
	},
	"RunTestConsistentList": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestConsistentList(ctx, t, h, h.advance, false, true, false)
	},
	"RunTestGetListNonRecursive": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestGetListNonRecursive(ctx, t, h.advance, h)
	},
	"RunTestListInconsistentContinuation": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestListInconsistentContinuation(ctx, t, h, h.compact)
	},
	"RunTestGetListWithoutErrorAggregation": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestGetListWithoutErrorAggregation(ctx, t, h, corruption(ctx))
	},
	"RunTestStats": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestStats(ctx, t, h, &h.codec, h.prefixer, false)
	},
	"RunTestCompactRevision": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestCompactRevision(ctx, t, h, h.advance, h.compact)
	},
	"RunTestWatchFromZero": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestWatchFromZero(ctx, t, h, h.compact)
	},
	"RunOptionalTestProgressNotify": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunOptionalTestProgressNotify(ctx, t, h, h.advance)
	},
	"RunTestWatchDispatchBookmarkEvents": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestWatchDispatchBookmarkEvents(ctx, t, h.cached(t), true)
	},
	"RunTestOptionalWatchBookmarksWithCorrectResourceVersion": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestOptionalWatchBookmarksWithCorrectResourceVersion(ctx, t, h.cached(t))
	},
}

var needUnsafeDeletion = map[string]suiteTest{
	"RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestDeleteWithConflictAndMissingExpectedTransformOrDecodeError(ctx, t, h.Interface, h.codec.broken.Store)
	},
	"RunTestDeleteExpectedTransformOrDecodeError": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestDeleteExpectedTransformOrDecodeError(ctx, t, h.Interface, h.codec.broken.Store)
	},
	"RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestDeleteWithSuggestionAndMissingExpectedTransformOrDecodeError(ctx, t, h.Interface)
	},
	"RunTestGetListWithErrorAggregation": func(ctx context.Context, t *testing.T, h *harness) {
		h.Interface = h.withBareTransformer(t)
		suite.RunTestGetListWithErrorAggregation(ctx, t, h, corruption(ctx))
	},
	"RunTestWatchWithUnsafeDelete": func(ctx context.Context, t *testing.T, h *harness) {
		suite.RunTestWatchWithUnsafeDelete(ctx, t, h, corruption(ctx))
	},
}

func nameOf[F any](function F) string {
	name := runtime.FuncForPC(reflect.ValueOf(function).Pointer()).Name()
	return name[strings.LastIndex(name, ".")+1:]
}

func suiteTests() map[string]suiteTest {
	all := maps.Clone(needMore)
	maps.Copy(all, needUnsafeDeletion)
	for _, run := range needOnlyAStorage {
		all[nameOf(run)] = func(ctx context.Context, t *testing.T, h *harness) { run(ctx, t, h.Interface) }
	}
	for _, run := range needATransformer {
		all[nameOf(run)] = func(ctx context.Context, t *testing.T, h *harness) { run(ctx, t, h) }
	}
	for _, run := range countCalls {
		all[nameOf(run)] = func(ctx context.Context, t *testing.T, h *harness) { run(ctx, t, h, h.checkCalls) }
	}
	return all
}

// The tests set global feature gates, so they run one at a time.
func TestKubernetesStorageSuite(t *testing.T) {
	tests := suiteTests()
	assert.Len(t, tests, 60)
	for _, mode := range []struct{ streaming, shared bool }{{true, false}, {false, true}} {
		for _, name := range slices.Sorted(maps.Keys(tests)) {
			t.Run(fmt.Sprintf("EtcdRangeStream=%v,ShareRevisions=%v/%s", mode.streaming, mode.shared, name), func(t *testing.T) {
				gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.EtcdRangeStream, mode.streaming)
				gates.SetFeatureGateDuringTest(t, feature.DefaultFeatureGate, features.AllowUnsafeMalformedObjectDeletion, needUnsafeDeletion[name] != nil)
				tests[name](t.Context(), t, newHarness(t, mode.shared))
			})
		}
	}
}
