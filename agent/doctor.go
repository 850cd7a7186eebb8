package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/kube/diagnose"
	"github.com/vkubelet/vkubelet/provider"
)

// A check's requests get checkLimit. One that is stuck in a call that cannot be
// cancelled, as on a dead mount, is left behind after checkGrace more.
const checkLimit, checkGrace = 5 * time.Second, time.Second

// DoctorOptions is what Doctor needs.
type DoctorOptions struct {
	Environ map[string]string
	// CheckProvider says what the host, or the backend, lacks for the configured provider.
	CheckProvider func(context.Context, *Config) error
	// InspectRoutes says how this host's routes to other nodes' pods stand.
	InspectRoutes func(provider.Topology) (provider.Routing, error)
	// CheckTelemetry says what is wrong with the OTEL_* variables.
	CheckTelemetry func(environ map[string]string) error
	Version        string
	Out            io.Writer
}

// doctor holds what the checks have learnt so far.
type doctor struct {
	DoctorOptions
	counts map[diagnose.Level]int

	// loaded has every setting that is right, even if others are wrong.
	loaded *loader
	config *Config
	// state is nil if not even its holder is known.
	state *statedir.Inspection
}

// Doctor checks what the agent needs, and prints each finding with its fix. It
// changes nothing, and may run beside the agent.
func Doctor(ctx context.Context, opts DoctorOptions) (healthy bool) {
	d := &doctor{DoctorOptions: opts, counts: map[diagnose.Level]int{}}
	fmt.Fprintf(d.Out, "vkubelet %s\n", d.Version)
	if d.checkConfig(ctx) {
		d.checkStateDir(ctx)
		d.checkProvider(ctx)
		d.checkPorts(ctx)
		d.checkCluster(ctx)
	}
	fmt.Fprintf(d.Out, "\nFailed: %d. Warnings: %d. Skipped: %d. Passed: %d.\n",
		d.counts[diagnose.Fail], d.counts[diagnose.Warn], d.counts[diagnose.Skip], d.counts[diagnose.OK])
	return d.counts[diagnose.Fail] == 0
}

type findings = []diagnose.Finding

// examine prints what a check finds, and returns its result: the zero value if it hangs.
func examine[T any](ctx context.Context, d *doctor, name diagnose.Check, check func(context.Context) (T, findings)) (result T) {
	type outcome struct {
		result T
		found  findings
	}
	limited, cancel := context.WithTimeout(ctx, checkLimit)
	defer cancel()
	done := make(chan outcome, 1)
	go func() {
		result, found := check(limited)
		done <- outcome{result, found}
	}()
	select {
	case o := <-done:
		if ctx.Err() == nil {
			d.report(o.found...)
			return o.result
		}
	case <-time.After(checkLimit + checkGrace):
		d.report(name.Fail("no answer in %s", checkLimit).Fix("look for a dead mount or a stuck program among those that the settings name"))
		return result
	case <-ctx.Done():
	}
	d.report(name.Fail("interrupted").Fix("run vkubelet doctor again"))
	return result
}

// run is examine for a check that later ones do not build on.
func (d *doctor) run(ctx context.Context, name diagnose.Check, check func(context.Context) findings) {
	examine(ctx, d, name, func(ctx context.Context) (struct{}, findings) { return struct{}{}, check(ctx) })
}

func (d *doctor) report(found ...diagnose.Finding) {
	const columns = "%-4s  %-19s  %s\n"
	for _, f := range found {
		d.counts[f.Level]++
		fmt.Fprintf(d.Out, columns, f.Level, f.Check, oneLine(f.Detail))
		for _, advice := range f.Advice {
			fmt.Fprintf(d.Out, columns, "", "", oneLine(advice))
		}
	}
}

// oneLine keeps a server's text from breaking the columns or steering the terminal.
func oneLine(text string) string {
	return hideTokens(strings.Join(strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " "))
}

func (d *doctor) agentRuns() bool { return d.state != nil && d.state.Holder.Running }

func (d *doctor) skip(why string, checks ...diagnose.Check) {
	for _, check := range checks {
		d.report(check.Skip("%s", why))
	}
}

// lacks reports, and skips the checks, if one of the variables is wrong.
func (d *doctor) lacks(variables []string, checks ...diagnose.Check) bool {
	i := slices.IndexFunc(variables, d.loaded.failed)
	if i >= 0 {
		d.skip(variables[i]+" has to be put right first", checks...)
	}
	return i >= 0
}

func (d *doctor) checkConfig(ctx context.Context) (read bool) {
	const check diagnose.Check = "configuration"
	d.loaded = examine(ctx, d, check, func(context.Context) (*loader, findings) {
		l := load(d.Environ)
		var found findings
		for _, s := range l.settings {
			switch {
			case s.problem == nil:
			case s.value == "":
				found = append(found, check.Fail("%s is not set: %v", s.Name, s.problem).Fix("set %s to %s", s.Name, s.wanted()))
			case errors.Is(s.problem, errConflict):
				found = append(found, check.Fail("%s=%s: %v", s.givenAs, s.shown(), s.problem).Fix("unset %s, unless it is the one meant", s.givenAs))
			default:
				found = append(found, check.Fail("%s=%s: %v", s.givenAs, s.shown(), s.problem).Fix("set %s to %s", s.givenAs, s.wanted()))
			}
		}
		if err := d.CheckTelemetry(d.Environ); err != nil {
			found = append(found, check.Fail("%v", err).Fix("correct or unset that variable"))
		}
		if found == nil {
			found = findings{check.OK("node %s, with the %s provider", l.config.NodeName, l.config.Provider)}
		}
		for _, unknown := range UnknownVariables(d.Environ) {
			found = append(found, check.Warn("%s is not a setting, and is ignored", unknown.Name).Fix("remove it, or rename it to %s", unknown.Nearest))
		}
		return l, found
	})
	if d.loaded == nil {
		d.skip("the configuration was not read", "all else")
		return false
	}
	d.config = &d.loaded.config
	return true
}

func (s *setting) wanted() string {
	if s.keywords != nil {
		return "one of " + s.Allowed
	}
	return s.Allowed
}
