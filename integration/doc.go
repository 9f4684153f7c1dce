// Package integration tests modrev against real etcd, through its public API.
package integration
