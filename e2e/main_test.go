// Package e2e drives the built vkubelet binary against a real control plane.
//
// Run it with `make test-e2e`. All tests share one control plane; each has a node
// and a namespace of its own, and its agent has the rights of system:node:<name> only.
package e2e

import (
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.Main(m, harness.Options{Module: "."})) }
