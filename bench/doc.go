// Package bench holds the Go benchmarks. docs/performance.md has the method.
package bench
