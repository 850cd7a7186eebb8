package doctor

import (
	"errors"
	"fmt"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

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
	// Advice holds commands and settings, one a line.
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
	fix, ok := errors.AsType[provider.Fix](err)
	if !ok {
		return c.Fail("%v", err).Fix("%s", otherwise)
	}
	// The fix gets its own line, so it is not repeated.
	detail, _ := strings.CutSuffix(err.Error(), string(fix))
	return c.Fail("%s", strings.TrimRight(detail, ":; ")).Fix("%s", fix)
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
	f.Advice = append(f.Advice[:len(f.Advice):len(f.Advice)], fmt.Sprintf(format, args...))
	return f
}
