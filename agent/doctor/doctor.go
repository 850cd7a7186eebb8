// Package doctor checks the configuration, this host and the cluster, and says how
// to fix what is wrong. But for a trial, it only reads, and creates no object but reviews, which are not stored.
package doctor

import (
	"cmp"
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

// programName in advice is replaced by the name of the program that was run.
const programName = "<program>"

// doctor holds what the checks have learnt so far.
type doctor struct {
	program config.Program
	out     io.Writer
	counts  map[level]int

	// config has every setting that is right, even if others are wrong.
	config *config.Config
	// state is nil if it is unknown whether an agent holds the state directory.
	state *statedir.Inspection
	// cluster is nil unless the API server has accepted the credentials.
	cluster *apiServer
	// providerWorks says that the provider's checks of the host and the backend have passed.
	providerWorks bool
}

// Run checks what the agent needs, and prints each finding with its fix. It may run
// beside the agent, and changes nothing unless trial asks for the provider's trial too.
func Run(program config.Program, environ map[string]string, trial bool, out io.Writer) (healthy bool) {
	d := &doctor{program: program, out: out, counts: map[level]int{}}
	fmt.Fprintf(d.out, "%s %s\n", program.Name, program.Version)
	if d.checkConfig(environ) {
		d.checkStateDir()
		d.checkProvider()
		d.inspectProvider()
		d.checkNetwork()
		d.checkPorts()
		d.checkCluster()
		d.checkEdge()
		if trial {
			d.runTrial()
		}
	}
	fmt.Fprintf(d.out, "\nFailed: %d. Warnings: %d. Skipped: %d. Passed: %d.\n",
		d.counts[levelFail], d.counts[levelWarn], d.counts[levelSkip], d.counts[levelOK])
	return d.counts[levelFail] == 0
}

// examine prints what a check finds, and returns its result: the zero value if it hangs.
func examine[T any](d *doctor, name checkName, check func(context.Context) (T, findings)) (result T) {
	type outcome struct {
		result T
		found  findings
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkLimit)
	defer cancel()
	done := make(chan outcome, 1)
	go func() {
		result, found := check(ctx)
		done <- outcome{result, found}
	}()
	select {
	case o := <-done:
		d.report(o.found...)
		return o.result
	case <-time.After(checkLimit + checkGrace):
		d.report(name.Fail("no answer in %s", checkLimit).Fix("look for a dead mount or a stuck program among those that the settings name"))
		return result
	}
}

// run is examine for a check that later ones do not build on.
func (d *doctor) run(name checkName, check func(context.Context) findings) {
	examine(d, name, func(ctx context.Context) (struct{}, findings) { return struct{}{}, check(ctx) })
}

func (d *doctor) report(found ...finding) {
	const columns = "%-4s  %-19s  %s\n"
	for _, f := range found {
		d.counts[f.Level]++
		fmt.Fprintf(d.out, columns, f.Level, f.Check, oneLine(f.Detail))
		for _, advice := range f.Advice {
			fmt.Fprintf(d.out, columns, "", "", oneLine(strings.ReplaceAll(advice, programName, d.program.Name)))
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

func (d *doctor) checkConfig(environ map[string]string) (read bool) {
	const check checkName = "configuration"
	d.config = examine(d, check, func(context.Context) (*config.Config, findings) {
		c, err := config.Load(d.program, environ)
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
		if err := telemetry.Check(environ); err != nil {
			found = append(found, check.Fail("%v", err).Fix("correct or unset that variable"))
		}
		if found == nil {
			found = findings{check.OK("node %s, with the %s provider", c.NodeName, c.Provider)}
		}
		for _, unknown := range c.UnknownVariables() {
			fix := "remove it"
			if unknown.Nearest != "" {
				fix += ", or rename it to " + unknown.Nearest
			}
			found = append(found, check.Warn("%s is not a setting, and is ignored", unknown.Name).Fix("%s", fix))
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

// level is how a check came out.
type level string

// The levels. Only levelFail makes a node unhealthy.
const (
	levelOK   level = "ok"
	levelWarn level = "warn"
	levelFail level = "FAIL"
	levelSkip level = "skip"
)

type findings = []finding

// finding is the outcome of one check.
type finding struct {
	Level  level
	Check  checkName
	Detail string
	// Advice holds the lines below the detail: commands, settings and the names of pods.
	Advice []string
}

// checkName names something that is checked. Its methods make the findings.
type checkName string

// The checks of the cluster that several files report on.
const (
	checkServer      checkName = "API server"
	checkTLS         checkName = "TLS"
	checkCredentials checkName = "credentials"
	checkPermission  checkName = "permission"
	checkNode        checkName = "Node"
	checkServing     checkName = "serving certificate"
	checkReach       checkName = "logs and exec"
)

// OK says that the check passed.
func (c checkName) OK(format string, args ...any) finding { return c.found(levelOK, format, args...) }

// Warn says that the node works, but something may not.
func (c checkName) Warn(format string, args ...any) finding {
	return c.found(levelWarn, format, args...)
}

// Fail says that something does not work.
func (c checkName) Fail(format string, args ...any) finding {
	return c.found(levelFail, format, args...)
}

// FailWith is Fail for an error. Its fix is the provider.Fix that the error wraps, or else otherwise.
func (c checkName) FailWith(err error, otherwise string) finding {
	return c.foundError(levelFail, err, otherwise)
}

// WarnWith is to Warn what FailWith is to Fail.
func (c checkName) WarnWith(err error, otherwise string) finding {
	return c.foundError(levelWarn, err, otherwise)
}

func (c checkName) foundError(outcome level, err error, otherwise string) finding {
	detail, fix := splitFix(err)
	return c.found(outcome, "%s", detail).Fix("%s", cmp.Or(string(fix), otherwise))
}

// splitFix takes an error's fix, if it has one, out of its text, as the fix gets a line of its own.
func splitFix(err error) (detail string, fix provider.Fix) {
	fix, _ = errors.AsType[provider.Fix](err)
	return strings.TrimRight(strings.TrimSuffix(err.Error(), string(fix)), ":; "), fix
}

// Skip says why nothing was established.
func (c checkName) Skip(format string, args ...any) finding {
	return c.found(levelSkip, format, args...)
}

func (c checkName) found(outcome level, format string, args ...any) finding {
	return finding{Level: outcome, Check: c, Detail: fmt.Sprintf(format, args...)}
}

// Fix adds what would put the finding right.
func (f finding) Fix(format string, args ...any) finding { return f.advise("fix: "+format, args...) }

// Run adds a command that would tell more.
func (f finding) Run(format string, args ...any) finding { return f.advise("run: "+format, args...) }

func (f finding) advise(format string, args ...any) finding {
	f.Advice = append(slices.Clip(f.Advice), fmt.Sprintf(format, args...))
	return f
}
