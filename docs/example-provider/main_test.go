package main

import (
	"testing"

	"github.com/vkubelet/vkubelet/provider/providertest"
)

// The provider starts this test binary as its keeper.
func TestMain(m *testing.M) { providertest.Main(m, kind()) }

func TestContract(t *testing.T) {
	providertest.Run(t, providertest.Opener(kind()), providertest.Options{Runs: true, Durable: true})
}
