package providertest

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
)

type sampleSettings struct {
	URL   string `env:"SAMPLE_URL,required"`
	Tries int    `env:"SAMPLE_TRIES" envDefault:"3" min:"1"`
	dir   string
}

func (s *sampleSettings) Complete(agent provider.AgentSettings, _ *setting.Loader) {
	s.dir = agent.StateDir
}

func (s *sampleSettings) Open(context.Context, provider.Host) (provider.Provider, error) {
	return nil, fmt.Errorf("opened with %s, %d and %s", s.URL, s.Tries, s.dir)
}

func TestOpenerReadsTheSettingsAsTheAgentDoes(t *testing.T) {
	kind := provider.Kind{Name: "sample", Settings: func() provider.Settings { return &sampleSettings{} }}
	for environ, want := range map[string]string{
		"SAMPLE_URL=here":                "opened with here, 3 and /state",
		"SAMPLE_TRIES=2":                 "SAMPLE_URL is not set",
		"SAMPLE_URL=here SAMPLE_TRIES=0": "too small",
	} {
		_, err := Opener(kind, strings.Fields(environ)...)(t.Context(), provider.Host{StateDir: "/state"})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", environ, err, want)
		}
	}
}
