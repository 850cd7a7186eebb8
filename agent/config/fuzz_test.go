package config

import (
	"encoding"
	"fmt"
	"math/big"
	"reflect"
	"strings"
	"testing"

	"github.com/vkubelet/vkubelet/provider/container"
	"github.com/vkubelet/vkubelet/provider/process"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// FuzzAmounts compares sizes, cores and counts with exact arithmetic.
func FuzzAmounts(f *testing.F) {
	for _, seed := range []string{"8 Gi", "1.5GiB", "0.1k", "500m", ".25", "1e3", "8191Pi", "99999999Pi", "9223372036854775807", "0.0000000001Ki", "1e99"} {
		f.Add(seed)
	}
	units := map[string]int64{
		"": 1, "m": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40, "Pi": 1 << 50,
	}
	f.Fuzz(func(t *testing.T, text string) {
		wantRoundedUp := func(got, scale int64) {
			plain := strings.TrimSuffix(strings.Join(strings.Fields(text), ""), "B")
			number := strings.TrimRight(plain, "kKmMGTPi")
			exact, ok := new(big.Rat).SetString(number)
			if !ok {
				t.Fatalf("%q was read as %d", text, got)
			}
			exact.Mul(exact, big.NewRat(units[plain[len(number):]]*scale, 1))
			if exact.Cmp(big.NewRat(got, 1)) > 0 || exact.Cmp(big.NewRat(got-1, 1)) <= 0 {
				t.Errorf("%q was read as %d, want %s", text, got, exact.FloatString(3))
			}
		}
		var size setting.Bytes
		if size.UnmarshalText([]byte(text)) == nil {
			wantRoundedUp(int64(size), 1)
		}
		var cpu setting.MilliCPU
		if err := cpu.UnmarshalText([]byte(text)); err == nil && strings.Contains(text, "m") {
			wantRoundedUp(int64(cpu), 1)
		} else if err == nil {
			wantRoundedUp(int64(cpu), 1000)
		}
	})
}

// readsBack checks that a value that is accepted means the same once it is written out.
func readsBack[T any, P interface {
	*T
	encoding.TextUnmarshaler
}](t *testing.T, text string, write func(T) string) {
	var first, second T
	if P(&first).UnmarshalText([]byte(text)) != nil {
		return
	}
	if err := P(&second).UnmarshalText([]byte(write(first))); err != nil || !reflect.DeepEqual(first, second) {
		t.Errorf("%T: %q is written as %q, which gives %v, %v", first, text, write(first), second, err)
	}
}

func asText[T ~string](value T) string  { return string(value) }
func asList[T ~[]string](list T) string { return strings.Join(list, ",") }

func FuzzValuesReadBack(f *testing.F) {
	for _, seed := range []string{
		"::ffff:10.0.0.1, fd00::A", "Cluster.Local.", "net/core/somaxconn,kernel.msg*", "Registry:5000", "host:6443/a/", "a=b, example.com/c='d'",
		"1 - 5", "ABCDEF.0123456789abcdef", "SHA256:" + strings.Repeat("aB", 32), "/bin: /usr/bin", "docker.io=mirror/cache/", "10 %",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		readsBack(t, text, asList[setting.Addresses])
		readsBack(t, text, asList[container.Sysctls])
		readsBack(t, text, asList[setting.Registries])
		readsBack(t, text, asList[CAHashes])
		readsBack(t, text, asText[setting.Domain])
		readsBack(t, text, asText[setting.ServerURL])
		readsBack(t, text, asText[setting.SearchPath])
		readsBack(t, text, asText[Token])
		readsBack(t, text, func(r process.UIDRange) string { return fmt.Sprintf("%d-%d", r.First, r.Last) })
		readsBack(t, text, func(labels setting.Labels) (text string) {
			for key, value := range labels {
				text += key + "=" + value + ","
			}
			return text
		})
		readsBack(t, text, func(mirrors setting.Mirrors) (text string) {
			for _, mirror := range mirrors {
				text += fmt.Sprintf("%s=%s,", mirror.Registry, mirror.URL)
			}
			return text
		})
	})
}

// FuzzSetting gives any variable any value. Only that variable may be blamed, and a token is never shown.
func FuzzSetting(f *testing.F) {
	blank, _ := load(nil)
	variables := blank.Loader.Variables
	for i := range variables {
		f.Add(uint8(i), []string{"-1", "'10 Mi'", "abcdef.0123456789abcdef", "a/b=1e99"}[i%4])
	}
	f.Fuzz(func(t *testing.T, index uint8, value string) {
		name := variables[int(index)%len(variables)].Name
		config, err := parse(stock(), map[string]string{ProviderVariable: "mock", name: value})
		if err != nil {
			t.Fatal(err)
		}
		for _, v := range config.Loader.Variables {
			if v.Problem != nil && v.Name != name {
				t.Errorf("%s=%q is blamed on %s: %v", name, value, v.Name, v.Problem)
			}
		}
		if err := config.err(); err != nil && (!strings.Contains(err.Error(), name) || setting.HideTokens(err.Error()) != err.Error() && name != "VKUBELET_TOKEN") {
			t.Errorf("%s=%q gives: %v", name, value, err)
		}
	})
}
