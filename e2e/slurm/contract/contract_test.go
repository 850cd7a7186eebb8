// Package contract holds the slurm provider to the providers' contract, as an ordinary
// user of a real Slurm, with no control plane.
package contract

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/slurm"
)

// imageVariable is set for the run as the user.
const imageVariable = "CONTRACT_IMAGE"

// TestMain starts the site as root, and runs this program again as the user. Jobs run
// it too, for the provider's hidden commands.
func TestMain(m *testing.M) {
	isCommand := len(os.Args) > 1 && !strings.HasPrefix(os.Args[1], "-")
	if isCommand || os.Getenv(imageVariable) != "" {
		providertest.Main(m, slurm.Kind())
	}
	if err := slurmsite.Install("../../tools"); err != nil {
		os.Exit(exitCode(err))
	}
	if why := slurmsite.Check(); why != nil {
		os.Exit(tools.SkipTests("the tests on Slurm", why))
	}
	os.Exit(slurmsite.Run(func(site *slurmsite.Site) int { return exitCode(runAsUser(site)) }))
}

func runAsUser(site *slurmsite.Site) error {
	image, err := site.Registry.PushBusybox(registry.Config{})
	if err != nil {
		return err
	}
	user := slurmsite.User()
	shared, err := user.MkdirTemp()
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	path, err := slurmsite.Publish(self)
	if err != nil {
		return err
	}
	cmd := user.Command(context.Background(), path, os.Args[1:]...)
	cmd.Env = append(slurmsite.AgentEnv(shared), imageVariable+"="+image, "TMPDIR="+os.TempDir())
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

func exitCode(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}

func TestContract(t *testing.T) {
	providertest.Run(t, providertest.Opener(slurm.Kind(), os.Environ()...), providertest.Options{Image: os.Getenv(imageVariable), Runs: true, Durable: true})
}
