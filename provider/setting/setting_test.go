package setting_test

import (
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider/setting"
)

func ExampleParse() {
	var settings struct {
		Timeout time.Duration `env:"FARM_TIMEOUT" envDefault:"30s" min:"1s" doc:"The time limit of one request."`
		Cache   setting.Bytes `env:"FARM_CACHE" envDefault:"1Gi" doc:"The size of the image cache."`
		Queue   string        `env:"FARM_QUEUE" oneof:"fast,cheap" doc:"The queue that pods join."`
	}
	err := setting.Parse(map[string]string{"FARM_CACHE": "8 GiB", "FARM_QUEUE": "slow"}, &settings)
	fmt.Println(settings.Timeout, settings.Cache)
	fmt.Println(err)
	// Output:
	// 30s 8Gi
	// FARM_QUEUE="slow": unknown value; allowed: fast, cheap
}

func declare(t *testing.T, environ map[string]string, structs ...any) *setting.Loader {
	t.Helper()
	loader := setting.NewLoader(environ)
	for _, settings := range structs {
		if _, err := loader.Declare("", settings); err != nil {
			t.Fatal(err)
		}
	}
	loader.Parse()
	return loader
}

func TestAGroupThatTwoStructsHoldIsDeclaredOnceAndFillsBoth(t *testing.T) {
	type logs struct {
		Files int `env:"LOG_FILES"`
	}
	var first struct{ logs }
	var second struct {
		Logs  logs
		Files int `env:"OPEN_FILES"`
	}
	loader := declare(t, map[string]string{"LOG_FILES": "3", "OPEN_FILES": "many"}, &first, &second)
	if len(loader.Variables) != 2 || first.Files != 3 || second.Logs.Files != 3 {
		t.Errorf("%d variables gave %+v and %+v", len(loader.Variables), first, second)
	}
	if got := loader.Mistakes(); len(got) != 1 || !strings.HasPrefix(got[0], "OPEN_FILES=") {
		t.Errorf("got %q, want only OPEN_FILES blamed", got)
	}
}

func TestTheLibrarysTypesAreReadAndShown(t *testing.T) {
	var settings struct {
		Zones  []string `env:"ZONES"`
		Share  float64  `env:"SHARE" max:"1"`
		Limit  *int     `env:"LIMIT"`
		Docker url.URL  `env:"DOCKER_HOST"`
		Proxy  *url.URL `env:"PROXY"`
	}
	environ := map[string]string{"ZONES": "a,b", "SHARE": "0.5", "LIMIT": "4", "DOCKER_HOST": "tcp://127.0.0.1:2375", "PROXY": "http://127.0.0.1:1"}
	for _, v := range declare(t, environ, &settings).Variables {
		if v.Problem != nil || v.Value() != environ[v.Name] {
			t.Errorf("%s=%s is shown as %q, with the problem %v", v.Name, environ[v.Name], v.Value(), v.Problem)
		}
	}
}

func TestSecretsAreNeverShown(t *testing.T) {
	var settings struct {
		PIN   uint    `env:"PIN" secret:"true"`
		Codes []uint  `env:"CODES" secret:"true"`
		Key   string  `env:"KEY" alias:"OLD_KEY" secret:"true"`
		Proxy url.URL `env:"PROXY"`
		Relay url.URL `env:"RELAY"`
	}
	loader := declare(t, map[string]string{
		"PIN": "hunter2", "CODES": "1,hunter2", "KEY": "a", "OLD_KEY": "hunter2", "PROXY": "http://me:hunter2@proxy", "RELAY": "http://me:hunter2@%zz",
	}, &settings)
	shown := loader.Mistakes()
	if len(shown) != 4 {
		t.Errorf("got %q, want four mistakes", shown)
	}
	for _, v := range loader.Variables {
		shown = append(shown, v.Value())
	}
	if all := strings.Join(shown, "\n"); strings.Contains(all, "hunter2") {
		t.Errorf("a secret is in:\n%s", all)
	}
}

func TestMistakesInADeclaration(t *testing.T) {
	for want, settings := range map[string]any{
		"not exported": &struct {
			key string `env:"KEY"`
		}{},
		`the option "file"`: &struct {
			Key string `env:"KEY,file"`
		}{},
		"envPrefix": &struct {
			Group struct{} `envPrefix:"A_"`
		}{},
		`the min of WAIT, "5"`: &struct {
			Wait time.Duration `env:"WAIT" min:"5"`
		}{},
		`the envDefault of TRIES, "ten"`: &struct {
			Tries int `env:"TRIES" envDefault:"ten"`
		}{},
		"KEY is not set": &struct {
			Key string `env:"KEY,required"`
		}{},
	} {
		if err := setting.Parse(nil, settings); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
