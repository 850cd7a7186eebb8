// Package cli is the entry point of a node agent. One call gives a program the commands
// run, doctor, config, gateway, providers, reset and version, and those of package local,
// for the providers that it lists:
//
//	func main() { cli.Main(mock.Kind(), myprovider.Kind()) }
//
// The program links no other provider. This package is the only one that reads the
// environment and the command line.
package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/caarlos0/env/v10"
	"github.com/urfave/cli/v2"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	exitFailure = 1
	// exitUsage says that the command line or the configuration is wrong, so that
	// a restart would not help.
	exitUsage = 2
)

// Program is a node agent with a list of providers.
type Program struct {
	// Name is for help and messages, and keeps the program apart from other agents on a host:
	// root's default state directory is /var/lib/NAME, and the commands that are run by hand
	// read /etc/NAME/NAME.env. By default, messages use the name that the program was run under,
	// and these paths "vkubelet-" and the last kind's name, so that renaming the file loses no state.
	Name string
	// Version defaults to that of the main module, as the Go toolchain recorded it.
	Version string
	// Kinds are the values of VKUBELET_PROVIDER. If there is only one, it is the default.
	Kinds []provider.Kind
}

// Main runs a program with these providers, and exits.
func Main(kinds ...provider.Kind) { Program{Kinds: kinds}.Main() }

// Main runs the command line of this process, and exits.
func (p Program) Main() {
	os.Exit(p.Run(os.Args, env.ToMap(os.Environ()), os.Stdout, os.Stderr))
}

// Run runs a command line, which starts with the program's path, and returns the exit
// code: 2 if the command line or the configuration is wrong, and 1 for other failures.
func (p Program) Run(args []string, environ map[string]string, stdout, stderr io.Writer) int {
	program := p.withDefaults(args[0])
	// A container's start passes through here, so hidden commands skip all other work.
	for _, kind := range p.Kinds {
		for _, command := range kind.Commands {
			if len(args) > 1 && args[1] == command.Name {
				return command.Run(args[2:], func() (string, error) { return config.StateDir(program, environ) })
			}
		}
	}
	program.Version = cmp.Or(p.Version, moduleVersion())
	in := &invocation{program: program, environ: environ, stdout: stdout, stderr: stderr}
	app := in.newApp()
	if err := checkKinds(program, app); err != nil {
		return in.report(fmt.Errorf("this program is built wrongly: %w", err))
	}
	args = slices.Concat(args[:1], commandFirst(app, args[1:]))
	if advice := adviseOnUpstreamFlags(args[1:]); advice != nil && !isLocalCommand(app, args[1:]) {
		fmt.Fprintf(stderr, "%s: settings are environment variables, not flags. In place of virtual-kubelet's:\n  %s\n", program.Name, strings.Join(advice, "\n  "))
		return exitUsage
	}
	if err := app.Run(args); err != nil {
		fmt.Fprintf(stderr, "%s: %v\nRun '%s help' for the commands.\n", program.Name, err, program.Name)
		return exitUsage
	}
	return in.exitCode
}

func (p Program) withDefaults(path string) config.Program {
	program := config.Program{Name: cmp.Or(p.Name, filepath.Base(path)), DirName: p.Name, Kinds: p.Kinds}
	if p.Name == "" && len(p.Kinds) > 0 {
		program.DirName = "vkubelet-" + p.Kinds[len(p.Kinds)-1].Name
	}
	return program
}

func checkKinds(program config.Program, app *cli.App) error {
	for _, kind := range program.Kinds {
		for _, command := range kind.Commands {
			if command.Name == "help" || app.Command(command.Name) != nil {
				return fmt.Errorf("the %s provider has a command named %s, as the agent does", kind.Name, command.Name)
			}
		}
	}
	return config.CheckKinds(program)
}

func moduleVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

// invocation is one run of a program.
type invocation struct {
	program        config.Program
	environ        map[string]string
	stdout, stderr io.Writer
	exitCode       int
}

func (in *invocation) newApp() *cli.App {
	readsEnvFile := "Unless VKUBELET_PROVIDER is set, it takes the service's settings from " + in.program.EnvFile() + "."
	description := "Settings are environment variables, listed in docs/configuration.md. Only VKUBELET_PROVIDER is required."
	if len(in.program.Kinds) == 1 {
		description = "Settings are environment variables, which the config command lists."
	}
	badFlag := func(_ *cli.Context, err error, _ bool) error {
		return fmt.Errorf("%w; settings are environment variables, not flags", err)
	}
	var trial bool
	app := &cli.App{
		Name:        in.program.Name,
		Usage:       "join a Kubernetes cluster as a Node, and run its pods on a provider",
		Description: description,
		Version:     in.program.Version,
		Action:      in.action(in.runAgent),
		Commands: []*cli.Command{
			{Name: "run", Usage: "run the node (the default)", Action: in.action(in.runAgent)},
			{
				Name:        "doctor",
				Usage:       "check the configuration, the cluster and this host, and say how to fix what is wrong",
				Description: "Without --trial, it changes nothing. " + readsEnvFile,
				Flags: []cli.Flag{
					&cli.BoolFlag{Name: "trial", Usage: "also run a trial job, where the provider has one", Destination: &trial, DisableDefaultText: true},
				},
				Action: in.action(func() int { return in.doctor(trial) }),
			},
			{
				Name:        "config",
				Usage:       "print every variable with its value, default and meaning",
				Description: "Secrets are hidden. " + readsEnvFile,
				Action:      in.action(in.printConfig),
			},
			{
				Name:        "gateway",
				Usage:       "run the cluster's gateway, for nodes behind NAT and Services to and from offloaded pods",
				Description: "It runs in the pod of deploy/kubernetes/gateway.yaml, and has settings of its own, listed in docs/configuration.md.",
				Action:      in.action(in.runGateway),
			},
			in.offlineKeyCommand(),
			{Name: "providers", Usage: "list the values of VKUBELET_PROVIDER", Action: in.action(in.listProviders)},
			{
				Name:        "reset",
				Usage:       "end the pods, and remove all that the agent made on this host",
				Description: "Stop the agent first. Pods get no grace period, and their logs and emptyDir volumes are deleted. The API server is not contacted. " + readsEnvFile,
				Action:      in.action(in.reset),
			},
			{Name: "version", Usage: "print the version", Action: in.action(in.printVersion)},
		},
		Writer:         in.stdout,
		ErrWriter:      in.stderr,
		OnUsageError:   badFlag,
		ExitErrHandler: func(*cli.Context, error) {},
	}
	app.Commands = slices.Insert(app.Commands, 1, in.localCommands(app)...)
	for _, command := range app.Commands {
		command.OnUsageError = badFlag
		command.HideHelpCommand = true
	}
	return app
}

// action adapts a command that takes no arguments and returns its exit code.
func (in *invocation) action(run func() int) cli.ActionFunc {
	return func(c *cli.Context) error {
		switch {
		case !c.Args().Present():
			in.exitCode = run()
			return nil
		case c.Command.Name == c.App.Name:
			return fmt.Errorf("unknown command %q", c.Args().First())
		}
		return fmt.Errorf("%s takes no arguments, but got %q", c.Command.Name, c.Args().First())
	}
}

// report prints the error, if there is one, and returns the exit code.
func (in *invocation) report(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintf(in.stderr, "%s: %v\n", in.program.Name, err)
	return failureCode(err)
}

func failureCode(err error) int {
	if _, misconfigured := errors.AsType[*config.Error](err); misconfigured {
		return exitUsage
	}
	return exitFailure
}
