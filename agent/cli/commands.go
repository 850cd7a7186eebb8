package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/vkubelet/vkubelet/agent"
	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/doctor"
	"github.com/vkubelet/vkubelet/agent/reset"
	"github.com/vkubelet/vkubelet/agent/systemd"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/telemetry"
)

func (in *invocation) runAgent() int {
	return in.runDaemon(func() (d daemon, err error) {
		// Private files are made with a private mode; the rest, such as a hostPath, is for pods to read.
		syscall.Umask(0o022)
		c, err := config.Load(in.program, in.environ)
		if c == nil {
			return d, err
		}
		if checker, ok := c.ProviderSettings.(provider.HostChecker); ok && err == nil {
			err = checker.CheckHost()
		}
		return daemon{
			unknown: c.UnknownVariables(), logLevel: c.LogLevel, logFormat: c.LogFormat,
			node: c.NodeName, provider: c.Provider, os: c.OS,
			run: func(ctx context.Context, tel *telemetry.Telemetry) error {
				return agent.Run(ctx, agent.Options{Config: c, Log: tel.Log, Metrics: tel.Metrics, KubeletMetrics: tel.KubeletMetrics})
			},
		}, err
	})
}

// daemon is the agent or the gateway, with its settings read.
type daemon struct {
	unknown   []config.UnknownVariable
	logLevel  config.LogLevel
	logFormat string
	// These three are for telemetry.
	node, provider, os string
	run                func(context.Context, *telemetry.Telemetry) error
}

// runDaemon runs one until a signal, and returns the exit code. load gives what it could read with its error.
func (in *invocation) runDaemon(load func() (daemon, error)) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	if err := forbidCoreDumps(); err != nil {
		return in.report(err)
	}
	if in.environ["GOGC"] == "" {
		debug.SetGCPercent(gcPercent)
	}

	d, err := load()
	if d.run == nil {
		return in.report(err)
	}
	var tel *telemetry.Telemetry
	if err == nil {
		tel, err = telemetry.Setup(ctx, telemetry.Options{
			Log:    telemetry.LogOptions{Level: slog.Level(d.logLevel), JSON: d.logFormat == config.LogJSON},
			Stderr: in.stderr, Environ: in.environ,
			Node: d.node, Provider: d.provider, OS: cmp.Or(d.os, runtime.GOOS), Version: in.program.Version,
		})
	}
	if err != nil {
		warnOfUnknown(d.unknown, telemetry.NewLogger(in.stderr, telemetry.LogOptions{}))
		in.report(err)
		return exitUsage
	}
	defer tel.Shutdown()
	warnOfUnknown(d.unknown, tel.Log)

	go returnMemory(ctx)
	if err := d.run(ctx, tel); err != nil {
		tel.Log.Error(in.program.Name+" stopped: "+err.Error(), "node", d.node) //nolint:sloglint // the last line is read by people, and a value would have its quotes escaped
		return failureCode(err)
	}
	return 0
}

func warnOfUnknown(variables []config.UnknownVariable, log *slog.Logger) {
	for _, unknown := range variables {
		log := log.With("variable", unknown.Name)
		if unknown.Nearest != "" {
			log = log.With("didYouMean", unknown.Nearest)
		}
		log.Warn("ignoring an unknown variable")
	}
}

func (in *invocation) doctor(trial bool) int {
	// The libraries' own complaints would only repeat its findings.
	telemetry.RouteLibraries(slog.New(slog.DiscardHandler))
	if !doctor.Run(in.program, in.withServiceSettings(in.program.EnvFile()), trial, in.stdout) {
		return exitFailure
	}
	return 0
}

// printConfig prints a wrong configuration too, and then its mistakes.
func (in *invocation) printConfig() int {
	c, err := config.Load(in.program, in.withServiceSettings(in.program.EnvFile()))
	if c != nil {
		err = cmp.Or(c.Print(in.stdout), err)
	}
	return in.report(err)
}

func (in *invocation) reset() int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	log := telemetry.NewLogger(in.stderr, telemetry.LogOptions{Level: slog.LevelWarn})
	telemetry.RouteLibraries(log)

	options := reset.Options{Program: in.program, Environ: in.withServiceSettings(in.program.EnvFile()), Out: in.stdout, Log: log}
	if err := reset.Run(ctx, options); err != nil {
		return in.report(fmt.Errorf("cannot reset: %w", err))
	}
	return 0
}

func (in *invocation) listProviders() int {
	for _, kind := range in.program.Kinds {
		fmt.Fprintf(in.stdout, "%-10s %s\n", kind.Name, kind.Summary)
	}
	return 0
}

func (in *invocation) printVersion() int {
	fmt.Fprintf(in.stdout, "%s %s (%s, %s/%s)\n", in.program.Name, in.program.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return 0
}

// withServiceSettings adds the systemd unit's settings for a command that is run by hand.
// The environment overrides the file, and if it names a provider the file is not read.
func (in *invocation) withServiceSettings(path string) map[string]string {
	if in.environ[config.ProviderVariable] != "" {
		return in.environ
	}
	text, err := os.ReadFile(path)
	if err != nil {
		if !errors.Is(err, fs.ErrNotExist) {
			fmt.Fprintf(in.stderr, "%s: going on without the service's settings, which root can read: %v\n", in.program.Name, err)
		}
		return in.environ
	}
	settings, complaints := systemd.ParseEnvFile(string(text))
	fmt.Fprintln(in.stderr, "Using the settings in", path)
	for _, complaint := range complaints {
		fmt.Fprintf(in.stderr, "%s: %s: %s\n", in.program.Name, path, complaint)
	}
	for name, value := range in.environ {
		// A shell's KUBECONFIG is its user's, not the node's.
		if name != "KUBECONFIG" {
			settings[name] = value
		}
	}
	return settings
}
