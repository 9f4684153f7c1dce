// Package integration holds the tests of modrev against real etcd, through its public API,
// in a package for each subject. Its own test checks the layout of the module.
package integration
