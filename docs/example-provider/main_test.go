package main

import (
	"os"
	"testing"

	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper/daemon"
)

func TestMain(m *testing.M) {
	// The provider starts this test binary as its keeper.
	if len(os.Args) > 1 && os.Args[1] == daemon.Command().Name {
		main()
	}
	os.Exit(m.Run())
}

func TestContract(t *testing.T) {
	providertest.Run(t, (&settings{Path: "/usr/bin:/bin"}).Open, providertest.Options{Runs: true, Durable: true})
}
