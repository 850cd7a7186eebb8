package doctor

import (
	"context"
	"os/signal"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

func (d *doctor) inspectProvider() {
	inspector, ok := d.config.ProviderSettings.(provider.Inspector)
	if !ok || !d.providerWorks {
		return
	}
	d.run("provider", func(ctx context.Context) (found findings) {
		for _, one := range inspector.Inspect(ctx) {
			found = append(found, findingOf(one))
		}
		return found
	})
}

func (d *doctor) runTrial() {
	const check checkName = "trial"
	runner, ok := d.config.ProviderSettings.(provider.TrialRunner)
	switch {
	case d.skipIfWrong([]string{"VKUBELET_PROVIDER"}, check):
	case !ok:
		d.skip("the "+d.config.Provider+" provider has none", check)
	case !d.providerWorks:
		d.skip("the provider has to be put right first", check)
	default:
		// A closed terminal or pipe must not keep the trial from cleaning up either.
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
		defer stop()
		runner.RunTrial(ctx, func(one provider.Finding) { d.report(findingOf(one)) })
	}
}

func findingOf(one provider.Finding) finding {
	switch check := checkName(one.Check); {
	case one.Fix == "":
		return check.OK("%s", one.Detail)
	case one.Warning:
		return check.Warn("%s", one.Detail).Fix("%s", one.Fix)
	default:
		return check.Fail("%s", one.Detail).Fix("%s", one.Fix)
	}
}
