// Vkubelet joins a Kubernetes cluster as a Node, and runs the pods that are
// scheduled to it on a provider.
package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/caarlos0/env/v10"
	"github.com/urfave/cli/v2"

	"github.com/vkubelet/vkubelet/agent"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/crilog"
	"github.com/vkubelet/vkubelet/provider/keeper"
	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/telemetry"
)

// version is set by the linker: -X main.version=v1.2.3.
var version string

const (
	exitFailure = 1
	// exitUsage says that the command line or the configuration is wrong, so that
	// a restart would not help.
	exitUsage = 2
)

// providerKind is one value of VKUBELET_PROVIDER.
type providerKind struct {
	name    agent.ProviderName
	summary string
	opener  func(*agent.Config) provider.Open
}

func providerKinds() []providerKind {
	return []providerKind{
		{agent.Process, "runs each container's command as a process on this host; needs no root", openProcess},
		{agent.Mock, "runs nothing and reports each pod's lifecycle, for tests of the control plane", func(*agent.Config) provider.Open { return mock.Open }},
	}
}

func openProcess(config *agent.Config) provider.Open {
	return process.Opener(process.Options{
		FirstUID:       config.ProcessUIDs.First,
		LastUID:        config.ProcessUIDs.Last,
		AllowRunAsUser: config.ProcessAllowRunAsUser,
		Path:           string(config.ProcessPath),
		Supervisor: supervisor.Options{
			Logs:       crilog.Limits{MaxSize: int64(config.PodLogMaxSize), MaxFiles: config.PodLogMaxFiles},
			MaxBackOff: config.MaxRestartBackOff,
		},
	})
}

func main() {
	// A container's start passes through here, so it skips the command-line parser.
	if len(os.Args) > 1 && os.Args[1] == "keeper" {
		os.Exit(keeper.Main(os.Args[2:], func() (string, error) { return agent.StateDir(env.ToMap(os.Environ())) }))
	}
	os.Exit(execute(os.Args, env.ToMap(os.Environ()), os.Stdout, os.Stderr))
}

// execute runs a command line and returns its exit code.
func execute(args []string, environ map[string]string, stdout, stderr io.Writer) int {
	var code int
	action := func(do func() int) cli.ActionFunc {
		return func(c *cli.Context) error {
			switch {
			case !c.Args().Present():
				code = do()
				return nil
			case c.Command.Name == c.App.Name:
				return fmt.Errorf("unknown command %q", c.Args().First())
			}
			return fmt.Errorf("%s takes no arguments, but got %q", c.Command.Name, c.Args().First())
		}
	}
	badFlag := func(_ *cli.Context, err error, _ bool) error {
		return fmt.Errorf("%w; settings are environment variables, not flags", err)
	}
	run := action(func() int { return runAgent(environ, stderr) })

	app := &cli.App{
		Name:        "vkubelet",
		Usage:       "join a Kubernetes cluster as a Node, and run its pods on a provider",
		Description: "Settings are environment variables, listed in docs/configuration.md. Only VKUBELET_PROVIDER is required.",
		Version:     buildVersion(),
		Action:      run,
		Commands: []*cli.Command{
			{Name: "run", Usage: "run the node (the default)", Action: run},
			{Name: "providers", Usage: "list the values of VKUBELET_PROVIDER", Action: action(func() int { return listProviders(stdout) })},
			{Name: "version", Usage: "print the version", Action: action(func() int { return printVersion(stdout) })},
		},
		Writer:         stdout,
		ErrWriter:      stderr,
		OnUsageError:   badFlag,
		ExitErrHandler: func(*cli.Context, error) {},
	}
	for _, command := range app.Commands {
		command.OnUsageError, command.HideHelpCommand = badFlag, true
	}
	if err := app.Run(args); err != nil {
		fmt.Fprintf(stderr, "vkubelet: %v\nRun 'vkubelet help' for the commands.\n", err)
		return exitUsage
	}
	return code
}

func runAgent(environ map[string]string, stderr io.Writer) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()

	config, err := agent.LoadConfig(environ)
	var logOptions telemetry.LogOptions
	if err == nil {
		logOptions = telemetry.LogOptions{Level: slog.Level(config.LogLevel), JSON: config.LogFormat == agent.LogJSON}
	}
	log := telemetry.NewLogger(stderr, logOptions)
	for _, unknown := range agent.UnknownVariables(environ) {
		log.Warn("ignoring an unknown variable", "variable", unknown.Name, "didYouMean", unknown.Nearest)
	}
	if err != nil {
		fmt.Fprintln(stderr, "vkubelet:", err)
		return exitUsage
	}
	telemetry.RouteLibraries(log)

	kinds := providerKinds()
	kind := kinds[slices.IndexFunc(kinds, func(k providerKind) bool { return k.name == config.Provider })]
	if err := agent.Run(ctx, agent.Options{Config: config, Open: kind.opener(config), Version: buildVersion(), Log: log}); err != nil {
		log.Error("vkubelet stopped: "+err.Error(), "node", config.NodeName)
		return exitFailure
	}
	return 0
}

func listProviders(stdout io.Writer) int {
	for _, kind := range providerKinds() {
		fmt.Fprintf(stdout, "%-10s %s\n", kind.name, kind.summary)
	}
	return 0
}

func printVersion(stdout io.Writer) int {
	fmt.Fprintf(stdout, "vkubelet %s (%s, %s/%s)\n", buildVersion(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return 0
}

func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
