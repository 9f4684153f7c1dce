// Package controlplane holds only tests: Kubernetes' own suites and servers on
// modrev, at the newest Kubernetes. It is a module of its own so that its
// requirements bind nobody.
package controlplane
