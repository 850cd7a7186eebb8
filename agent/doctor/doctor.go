// Package doctor checks the configuration, this host and the cluster, and says how
// to fix what is wrong. It only reads, and creates no object but reviews, which are not stored.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/telemetry"
)

// A check's requests get checkLimit. One that is stuck in a call that cannot be
// cancelled, as on a dead mount, is left behind after checkGrace more.
const checkLimit, checkGrace = 5 * time.Second, time.Second

// Options is what Run needs.
type Options struct {
	Kinds   []provider.Kind
	Environ map[string]string
	Version string
	Out     io.Writer
}

// doctor holds what the checks have learnt so far.
type doctor struct {
	Options
	counts map[level]int

	// config has every setting that is right, even if others are wrong.
	config *config.Config
	// state is nil if not even its holder is known.
	state *statedir.Inspection
}

// Run checks what the agent needs, and prints each finding with its fix. It
// changes nothing, and may run beside the agent.
func Run(ctx context.Context, opts Options) (healthy bool) {
	d := &doctor{Options: opts, counts: map[level]int{}}
	fmt.Fprintf(d.Out, "vkubelet %s\n", d.Version)
	if d.checkConfig(ctx) {
		d.checkStateDir(ctx)
		d.checkProvider(ctx)
		d.checkPorts(ctx)
		d.checkCluster(ctx)
	}
	fmt.Fprintf(d.Out, "\nFailed: %d. Warnings: %d. Skipped: %d. Passed: %d.\n",
		d.counts[levelFail], d.counts[levelWarn], d.counts[levelSkip], d.counts[levelOK])
	return d.counts[levelFail] == 0
}

// examine prints what a check finds, and returns its result: the zero value if it hangs.
func examine[T any](ctx context.Context, d *doctor, name checkName, check func(context.Context) (T, findings)) (result T) {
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
func (d *doctor) run(ctx context.Context, name checkName, check func(context.Context) findings) {
	examine(ctx, d, name, func(ctx context.Context) (struct{}, findings) { return struct{}{}, check(ctx) })
}

func (d *doctor) report(found ...finding) {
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
	return setting.HideTokens(strings.Join(strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " "))
}

func (d *doctor) agentRuns() bool { return d.state != nil && d.state.Holder.Running }

func (d *doctor) skip(why string, checks ...checkName) {
	for _, check := range checks {
		d.report(check.Skip("%s", why))
	}
}

// skipIfWrong skips the checks if one of the variables is wrong, and reports whether it did.
func (d *doctor) skipIfWrong(variables []string, checks ...checkName) bool {
	i := slices.IndexFunc(variables, d.config.Loader.Failed)
	if i >= 0 {
		d.skip(variables[i]+" has to be put right first", checks...)
	}
	return i >= 0
}

func (d *doctor) checkConfig(ctx context.Context) (read bool) {
	const check checkName = "configuration"
	d.config = examine(ctx, d, check, func(context.Context) (*config.Config, findings) {
		c, err := config.Load(d.Kinds, d.Environ)
		if c == nil {
			return nil, findings{check.Fail("%v", err).Fix("correct the program's list of providers")}
		}
		var found findings
		for _, v := range c.Loader.Variables {
			switch {
			case v.Problem == nil:
			case v.Given == "":
				found = append(found, check.Fail("%s is not set: %v", v.Name, v.Problem).Fix("set %s to %s", v.Name, allowedValues(v)))
			case errors.Is(v.Problem, config.ErrConflict):
				found = append(found, check.Fail("%s=%s: %v", v.GivenAs, v.Quoted(), v.Problem).Fix("unset %s, unless it is the one meant", v.GivenAs))
			default:
				found = append(found, check.Fail("%s=%s: %v", v.GivenAs, v.Quoted(), v.Problem).Fix("set %s to %s", v.GivenAs, allowedValues(v)))
			}
		}
		if err := telemetry.Check(d.Environ); err != nil {
			found = append(found, check.Fail("%v", err).Fix("correct or unset that variable"))
		}
		if found == nil {
			found = findings{check.OK("node %s, with the %s provider", c.NodeName, c.Provider)}
		}
		for _, unknown := range c.UnknownVariables() {
			found = append(found, check.Warn("%s is not a setting, and is ignored", unknown.Name).Fix("remove it, or rename it to %s", unknown.Nearest))
		}
		return c, found
	})
	if d.config == nil {
		d.skip("the configuration was not read", "all else")
	}
	return d.config != nil
}

func allowedValues(v *setting.Variable) string {
	if v.Keywords != nil {
		return "one of " + v.Allowed
	}
	return v.Allowed
}
