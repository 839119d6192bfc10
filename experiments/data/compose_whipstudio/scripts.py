"""Drafts correct training scripts.

A draft uses fixed names (`opt`, `loss`, `out`, `T` for prepared targets, `F.`, `optim.`), so that a bug can be a
regular expression. A `Style` then gives the draft and its broken versions their own names and imports.
"""

import re
from dataclasses import dataclass
from random import Random
from typing import Any


def spin(rng: Random, text: str) -> str:
    """Replaces each `{a|b|c}` by one of its choices, innermost first."""
    count = 1
    while count:
        text, count = re.subn(r"\{([^{}]*)\}", lambda match: rng.choice(match[1].split("|")), text)
    return text


def fill(text: str, values: dict[str, str]) -> str:
    return re.sub(r"\$([a-z]+)", lambda match: values[match[1]], text)


@dataclass(frozen=True)
class Draft:
    data: dict[str, Any]
    code: str
    values: dict[str, str]
    """`d`, `h` and `k` are the input, hidden and output widths, `x` and `t` the batch, `last` the last layer."""


def draw_data(rng: Random) -> dict[str, Any]:
    labels = rng.choices(["class", "binary", "multi"], [5, 3, 2])[0]
    kinds = ["shared", "shared", "linear"] if labels == "multi" else ["linear", "blobs", "magnitude", "ring"]
    kind = rng.choice(kinds)
    curved = kind in ("magnitude", "ring")
    classes = 2 if labels == "binary" or kind == "ring" else rng.randint(2, 4) if curved else rng.randint(3, 7)
    return {
        "kind": kind,
        "features": rng.randint(classes + 1, 12 if curved else 32),
        "classes": classes,
        "labels": labels,
        "output": "probabilities" if rng.random() < 0.27 else "logits",
        "seed": rng.randrange(1000, 1_000_000),
    }


def describe(data: dict[str, Any]) -> str:
    held = {
        "class": f"y holds one of {data['classes']} classes",
        "binary": "y holds 0.0 or 1.0",
        "multi": f"each row of y holds {data['classes']} labels, each 0 or 1",
    }[data["labels"]]
    output = data["output"]
    if data["labels"] == "binary":
        output = f"one {'logit' if output == 'logits' else 'probability'} for class 1"
    return f"X has {data['features']} features and {held}; model outputs {output}."


def draw_model(rng: Random, data: dict[str, Any]) -> tuple[str, str]:
    """Returns the lines that build `model`, and an expression for its last linear layer."""
    end, call = "", ""
    if data["output"] == "probabilities":
        soft = data["labels"] == "class"
        end, call = (", nn.Softmax({dim=1|dim=-1|1})", ".softmax(1)") if soft else (", nn.Sigmoid()", ".sigmoid()")
    act = "nn.{ReLU|ReLU|ReLU|Tanh|GELU|SiLU|ELU|LeakyReLU}()"
    middle = rng.choices(
        [act, f"{act}, nn.Dropout({{0.1|0.05|0.2}})", f"nn.{{LayerNorm|BatchNorm1d}}($h), {act}"], [8, 1, 1]
    )[0]
    a, b, last = "nn.Linear($d, $h)", "nn.Linear($h, $k{||||||, bias=False})", f"model[{-2 if end else -1}]"
    flat = data["kind"] not in ("magnitude", "ring")
    forms = [
        (5 * flat, f"model = nn.Sequential(nn.Linear($d, $k){end})", "model[0]")
        if end
        else (7 * flat, "model = nn.Linear({$d|$d|X.shape[1]|X.size(1)}, $k)", "model"),
        (6, f"model = nn.Sequential({a}, {middle}, {b}{end})", last),
        (1, f"model = nn.Sequential({a}, {act}, nn.Linear($h, $h), {act}, {b}{end})", last),
        (1, f"layers = [{a}, {middle}, {b}{end}]\nmodel = nn.Sequential(*layers)", last),
        (1, f"H = $h\nmodel = nn.Sequential({a}, {middle}, {b}{end})".replace("$h", "H").replace("= H", "= $h"), last),
        (2, f"body = nn.Sequential({a}, {middle})\nhead = {b}\nmodel = nn.Sequential(body, head{end})", "head"),
        (2, f"body = {a}\nhead = {b}\nmodel = nn.Sequential(body, {middle}, head{end})", "head"),
        (1, f"body, head = {a}, {b}\nmodel = nn.Sequential(body, {act}, head{end})", "head"),
        (
            16,  # Most of these turn out too long.
            "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"        self.body{{ = {a}@        self.head = {b}|, self.head = {a}, {b}}}\n".replace("@", "\n")
            + "    def forward(self, x):\n"
            f"        return self.head({{F.relu|torch.relu|torch.tanh|F.gelu}}(self.body(x))){call}\nmodel = Net()",
            "model.head",
        ),
    ]
    _, text, layer = rng.choices(forms, [form[0] for form in forms])[0]
    return text, layer


# Each loss is (how its targets come from y, its lines). `$o` is the model's output and `$t` the targets.
PLAIN = "{$y|$y|$y|$y.long()}"
HOT = "{F.one_hot($y, $k).float()|F.one_hot($y).float()|torch.eye($k)[$y]}"
FLOAT = "{$y|$y|$y|$y.float()}"
SIGN = "{2 * $y - 1|$y * 2 - 1}"
DIM = "{1|dim=1|dim=-1|-1}"
PICK = "{[range(len($t)), $t]|[torch.arange(len($t)), $t]|.gather(1, $t[:, None])}"
EPS = "1e-{6|7|8}"
LOSSES = {
    ("class", "logits"): [
        (PLAIN, "loss = F.cross_entropy($o, $t)"),
        (PLAIN, "loss = F.cross_entropy($o, $t{|, label_smoothing=0.{1|05}|, reduction='mean'})"),
        (PLAIN, "crit = nn.CrossEntropyLoss()\nloss = crit($o, $t)"),
        (PLAIN, "crit = nn.CrossEntropyLoss({|label_smoothing=0.1})\nloss = crit($o, $t)"),
        (PLAIN, "losses = F.cross_entropy($o, $t, reduction='none')\nloss = losses.mean()"),
        (PLAIN, f"loss = F.nll_loss({{F.log_softmax($o, |$o.log_softmax(}}{DIM}), $t)"),
        (PLAIN, f"crit = nn.NLLLoss()\nlogp = F.log_softmax($o, {DIM})\nloss = crit(logp, $t)"),
        ("$y", f"logp = $o.log_softmax({DIM})\nloss = -logp{PICK}.mean()"),
        ("$y", f"probs = {{torch.softmax($o, |$o.softmax(}}{DIM})\nloss = -torch.log(probs{PICK} + {EPS}).mean()"),
        ("$y", "out = $o\nloss = (out.logsumexp(1) - out[range(len($t)), $t]).mean()"),
        (PLAIN, "loss = F.multi_margin_loss($o, $t)"),
        (HOT, f"loss = -($t * {{F.log_softmax($o, |$o.log_softmax(}}{DIM})).sum(1).mean()"),
        (HOT, f"probs = $o.softmax({DIM})\nloss = {{((probs - $t) ** 2).sum(1).mean()|F.mse_loss(probs, $t)}}"),
        (HOT, f"loss = F.kl_div($o.log_softmax({DIM}), $t, reduction='batchmean')"),
        (HOT, "out = $o.exp()\nprobs = out / out.sum(1, keepdim=True)\nloss = -($t * probs.log()).sum(1).mean()"),
    ],
    ("class", "probabilities"): [
        (PLAIN, f"loss = F.nll_loss({{torch.log($o + {EPS})|$o.clamp(min={EPS}).log()}}, $t)"),
        (PLAIN, f"crit = nn.NLLLoss()\nloss = crit(torch.log($o + {EPS}), $t)"),
        ("$y", f"probs = $o{PICK}\nloss = -{{torch.log(probs + {EPS})|probs.clamp(min={EPS}).log()}}.mean()"),
        (HOT, f"loss = -($t * torch.log($o + {EPS})).sum(1).mean()"),
        (HOT, "loss = {F.mse_loss($o, $t)|(($o - $t) ** 2).sum(1).mean()}"),
    ],
    ("binary", "logits"): [
        (FLOAT, "loss = F.binary_cross_entropy_with_logits($o, $t)"),
        (FLOAT, "crit = nn.BCEWithLogitsLoss()\nloss = crit($o, $t)"),
        (FLOAT, "crit = nn.BCEWithLogitsLoss()\nout = $o\nloss = crit(out, $t)"),
        (FLOAT, "crit = nn.BCELoss()\nloss = crit({torch.sigmoid($o)|$o.sigmoid()}, $t)"),
        (FLOAT, "probs = {torch.sigmoid($o)|$o.sigmoid()}\nloss = F.binary_cross_entropy(probs, $t)"),
        ("$y", "probs = torch.sigmoid($o)\nloss = {((probs - $t) ** 2)|(probs - $t).pow(2)}.mean()"),
        ("$y", "out = $o\nloss = (F.softplus(out) - $t * out).mean()"),
        (
            "$y",
            "probs = $o.sigmoid().clamp(1e-6, 1 - 1e-6)\n"
            "loss = -($t * probs.log() + (1 - $t) * (1 - probs).log()).mean()",
        ),
        (SIGN, "loss = {F.softplus(-$t * $o)|-F.logsigmoid($t * $o)}.mean()"),
        (SIGN, "loss = {F.relu(1 - $t * $o)|(1 - $t * $o).clamp(min=0)}.mean()"),
        (SIGN, "loss = {F.soft_margin_loss($o, $t)|F.mse_loss($o.tanh(), $t)}"),
    ],
    ("binary", "probabilities"): [
        (FLOAT, "loss = F.binary_cross_entropy($o, $t)"),
        (FLOAT, "crit = nn.BCELoss()\nloss = crit($o, $t)"),
        (FLOAT, "crit = nn.{BCELoss|MSELoss}()\nloss = crit($o, $t)"),
        ("$y", "loss = {(($o - $t) ** 2).mean()|($o - $t).square().mean()|F.mse_loss($o, $t)}"),
        ("$y", "probs = $o\nloss = -($t * torch.log(probs + 1e-7) + (1 - $t) * torch.log(1 - probs + 1e-7)).mean()"),
        ("$y", "probs = $o.clamp(1e-6, 1 - 1e-6)\nloss = -torch.where($t > 0, probs, 1 - probs).log().mean()"),
    ],
}

# Each loop is (lines before it, its lines, inputs, targets). `$s` holds the targets of all rows.
EPOCHS = "for epoch in range($epochs):\n    "
STEPS = "for it in range($steps):"
SAMPLE = "\n    idx = {torch.randint(len(X), ($b,))|torch.randint(0, len(X), ($b,))|torch.randperm(len(X))[:$b]}"
LOOPS = [
    *[("", STEPS, "X", "$s")] * 8,
    ("", STEPS + SAMPLE, "X[idx]", "$s[idx]"),
    ("", STEPS + SAMPLE + "\n    xb, yb = X[idx], $s[idx]", "xb", "yb"),
    ("", EPOCHS + "for idx in torch.randperm(len(X)).split($b):", "X[idx]", "$s[idx]"),
    ("", EPOCHS + "for xb, yb in zip(X.split($b), $s.split($b)):", "xb", "yb"),
    ("", EPOCHS + "for xb, yb in zip(X.chunk($n), $s.chunk($n)):", "xb", "yb"),
    ("", EPOCHS + "for j in range(0, len(X), $b):\n        xb, yb = X[j:j + $b], $s[j:j + $b]", "xb", "yb"),
    (
        "",
        EPOCHS + "perm = torch.randperm(len(X))\n    for xb, yb in zip(X[perm].split($b), $s[perm].split($b)):",
        "xb",
        "yb",
    ),
    ("loader = list(zip(X.split($b), $s.split($b)))", EPOCHS + "for xb, yb in loader:", "xb", "yb"),
    (
        "loader = DataLoader(TensorDataset(X, $s), batch_size=64, shuffle=True)",
        "for epoch in range({3|4}):\n    for xb, yb in loader:",
        "xb",
        "yb",
    ),
]
ADAM_RATE = "{0.02|0.03|0.04|0.05|0.05|0.06|0.08|0.1|3e-2|5e-2}"
OPTIMIZERS = [
    *[("Adam", ADAM_RATE, "{||||||, weight_decay=1e-{4|5}|, betas=(0.9, 0.99)|, eps=1e-{6|7}}")] * 3,
    ("AdamW", ADAM_RATE, "{||, weight_decay=0.{01|05|1}}"),
    ("{NAdam|Adamax|AdamW}", ADAM_RATE, ""),
    ("SGD", "{0.3|0.5|0.8|1.0}", "{|||, weight_decay=1e-{3|4}}"),
    *[("SGD", "{0.1|0.2|0.3|0.5}", ", momentum=0.{9|9|8}{||||, nesterov=True|, weight_decay=5e-4}")] * 2,
    ("RMSprop", "{0.01|0.02|0.03}", "{|||, alpha=0.9|, momentum=0.5}"),
    ("Adagrad", "{0.1|0.2|0.3}", ""),
]
SCHEDULES = (
    "{StepLR(opt, {step_size=|}{10|15|20}, {gamma=|}0.{5|7|8})|ExponentialLR(opt, {gamma=|}0.{99|98|97})"
    "|CosineAnnealingLR(opt, {T_max=|}$steps)|LambdaLR(opt, lambda n: 0.{99|98} ** n)}"
)
# Lines that do no harm, most of them like some bug's: (where, text).
HARMLESS = [
    ("data", "perm = torch.randperm(len(X))\nX, y = X[perm], y[perm]"),
    ("data", "{X = X.clamp(-{4|5}, {4|5})|X = X.float()|X = X + 0.0{1|5} * torch.randn_like(X)|X = X.detach()}"),
    ("data", "{X, y = X[:400], y[:400]|X, y = X[64:], y[64:]|X, y = X.flip(0), y.flip(0)}"),
    ("data", "{X = (X - X.mean()) / X.std()|X = X / X.std(0)|torch.manual_seed({0|1|42})}"),
    ("data", "y = y.{clone()|clamp(min=0)|contiguous()|detach()|clamp(0, $k)}"),
    ("model", "{$last.bias.requires_grad_(False)|$last.bias.requires_grad = False}"),
    ("model", "{nn.init.zeros_($last.bias)|nn.init.xavier_uniform_($last.weight)}"),
    ("model", "{nn.init.normal_($last.weight, std=0.{1|2})|nn.init.zeros_($last.weight)}"),
    ("model", "{model.train()|model.requires_grad_(True)|model = model.float()|torch.set_grad_enabled(True)}"),
    ("model", "for p in model.parameters():\n    p.requires_grad = True"),
    ("loss", "loss {+=|= loss +} 1e-{3|4} * $last.weight.{pow(2).sum()|abs().sum()|norm()}"),
    ("loss", "loss = {loss * 2|loss / 2|0.5 * loss|loss.clamp(max={10|100})}"),
    ("grad", "nn.utils.clip_grad_{norm|norm|value}_(model.parameters(), {1.0|5.0|0.5|2})"),
    ("grad", "nn.utils.clip_grad_norm_(model.parameters(), {max_norm=|}{1.0|5.0|1})"),
    ("step", "{last = loss.detach()|last = loss.item()|print(loss.item())|loss = loss.detach()}"),
    ("step", "history.append(loss.{detach()|item()|detach().item()})"),
    ("step", "{$last.weight.data.clamp_(-5, 5)|$last.weight.data.mul_(0.999)}"),
    ("step", "opt.param_groups[0]['lr'] *= 0.{99|98|995}"),
    ("step", "if loss{|.item()} < {1e-3|0.01|1e-4}:\n    break"),
    ("end", "{model.eval()|model.eval()|model.requires_grad_(False)|model.zero_grad()}"),
    ("end", "with torch.no_grad():\n    preds = model(X)"),
]


def draw_loss(rng: Random, data: dict[str, Any]) -> tuple[str, str, str]:
    """Returns the targets in terms of `$y`, the output in terms of `$x`, and the loss's lines."""
    targets, text = rng.choice(LOSSES["class" if data["labels"] == "class" else "binary", data["output"]])
    targets, output = spin(rng, targets), "model($x)"
    if data["labels"] == "binary":
        if rng.random() < 0.6:
            output += spin(rng, "{.squeeze(1)|.squeeze()|.squeeze(-1)|.view(-1)|.flatten()|[:, 0]}")
        else:
            targets = targets.replace("$y", spin(rng, "$y{.unsqueeze(1)|.view(-1, 1)|[:, None]|.reshape(-1, 1)}"))
    if not re.search(r"^(out|probs|logp) =", text, re.M) and rng.random() < 0.45:
        text = re.sub(r"^(?=loss(es)? = .*\$o)", "out = @\n", text, flags=re.M).replace("$o", "out").replace("@", "$o")
    return targets, output, spin(rng, text)


def draw_update(rng: Random, slots: dict[str, list[str]], counted: bool) -> tuple[list[str], list[str], list[str]]:
    """Returns the optimizer's set-up, and the loop's lines before and after the loss."""
    back = ["loss.backward()", *slots["grad"]]
    if rng.random() < 0.06:
        rule = rng.choice(
            [
                "with torch.no_grad():\n    for p in model.parameters():\n        p -= {0.5|0.8|1.0} * p.grad",
                "for p in model.parameters():\n    p.data -= {0.5|0.8|1.0} * p.grad",
            ]
        )
        return [], [], rng.choice([["model.zero_grad()", *back, rule], [*back, rule, "model.zero_grad()"]])
    name, rate, options = rng.choice(OPTIMIZERS)
    setup, params = [], "model.parameters()"
    if rng.random() < 0.14:
        params = "params"
        setup.append("params = {list(model.parameters())|[p for p in model.parameters() if p.requires_grad]}")
    if rng.random() < 0.12:
        setup.append(f"LR = {rate}")
        rate = "LR"
    setup.append(f"opt = optim.{name}({params}, {{lr=|lr=|lr=|lr=|lr=|}}{rate}{options})")
    zero, step = "{opt|opt|opt|opt|model}.zero_grad({|||||set_to_none=True})", ["opt.step()"]
    if rng.random() < 0.17:
        setup.append(f"sched = optim.lr_scheduler.{SCHEDULES}")
        step.append("sched.step()")
    if counted and rng.random() < 0.08:
        return setup, [], [*back, "if {it % 2 == 1|(it + 1) % 2 == 0}:", *(f"    {line}" for line in [*step, zero])]
    before, after = rng.choice([([zero], [*back, *step]), ([], [zero, *back, *step]), ([], [*back, *step, zero])])
    return setup, before, after


def draw(rng: Random) -> Draft:
    data = draw_data(rng)
    model, last = draw_model(rng, data)
    targets, output, loss = draw_loss(rng, data)
    before_loop, loop, x, t = rng.choice(LOOPS)
    slots: dict[str, list[str]] = {where: [] for where, _ in HARMLESS}
    for where, text in rng.sample(HARMLESS, 0 if model.startswith("class") else rng.choice([0, 1, 1, 1, 2])):
        slots[where].append(text)
    if model.startswith("body") and data["kind"] in ("linear", "blobs", "shared") and rng.random() < 0.2:
        slots["model"].append("body.requires_grad_(False)")
    if re.search("Dropout|BatchNorm", model):
        slots["end"] = ["model.eval()"]
    source, prepared = "y", []
    if targets != "$y":
        if targets.startswith("$y") and " - " not in targets and loss.count("$t") == 1 and rng.random() < 0.5:
            loss = loss.replace("$t", targets.replace("$y", "$t"))
        else:
            source, prepared = "T", ["T = " + targets.replace("$y", "y")]
    criterion = [line for line in loss.split("\n") if line.startswith("crit =")]
    forward = [line for line in loss.split("\n") if line not in criterion]
    optimizer, before, after = draw_update(rng, slots, loop.startswith(STEPS))
    inputs, built = [*slots["data"], *prepared, before_loop], [model, *slots["model"]]
    setup = rng.choice(
        [
            [*inputs, *built, *criterion, *optimizer],
            [*inputs, *built, *optimizer, *criterion],
            [*built, *inputs, *criterion, *optimizer],
            [*built, *optimizer, *criterion, *inputs],
        ]
    )
    if any("history" in line for line in slots["step"]):
        setup.append("history = []")
    indent = " " * (4 if loop.startswith(STEPS) else 8)
    inner = spin(rng, "\n".join([*before, *forward, *slots["loss"], *after, *slots["step"]])).split("\n")
    lines = [*setup, loop, *(indent + line for line in inner), *slots["end"]]
    batches = rng.choice([4, 4, 8])
    values = {
        "d": str(data["features"]),
        "h": spin(rng, "{12|16|16|20|24|32|32}"),
        "k": "1" if data["labels"] == "binary" else str(data["classes"]),
        "b": str(512 // batches),
        "n": str(batches),
        "steps": spin(rng, "{20|25|30|30|35|40|40|45|50}"),
        "epochs": spin(rng, "{5|6|8|10}" if batches == 4 else "{3|4|5}"),
        "s": source,
        "x": x,
        "t": t.replace("$s", source),
        "last": last,
    }
    code = spin(rng, "".join(f"{line}\n" for line in lines if line)).replace("$o", output)
    return Draft(data, fill(code, values), values)


NAMES = {
    "opt": "{opt|opt|optimizer|optimizer|optimizer|optimiser|solver}",
    "loss": "{loss|loss|loss|loss|loss|cost|err|objective|train_loss}",
    "out": "{out|output|outputs|pred|y_hat|scores|z|y_pred}",
    "crit": "{criterion|criterion|loss_fn|loss_fn|crit|loss_func}",
    "sched": "{sched|scheduler|schedule}",
    "idx": "{idx|batch|ids|rows|ix}",
    "perm": "{perm|order|shuffle}",
    "it": "{step|epoch|epoch|i|it|t|_}",
    "epoch": "{epoch|epoch|_|e|ep}",
    "j": "{i|start|j}",
    "T": "{target|targets|labels|Y|y_true}",
    "H": "{hidden|width|H|n_hidden}",
    "LR": "{lr|LR|learning_rate|rate}",
    "probs": "{probs|prob|q|proba}",
    "logp": "{logp|log_probs|lp}",
    "params": "{params|weights|trainable}",
    "p": "{p|p|param|w}",
    "history": "{history|log|curve}",
    "loader": "{loader|batches|train_data}",
    "Net": "{Net|MLP|Classifier|Model}",
}


@dataclass(frozen=True)
class Style:
    imports: list[str]
    names: dict[str, str]

    def render(self, code: str) -> str:
        renamed = re.sub(r"(?<!')\b[A-Za-z_]\w*", lambda match: self.names.get(match[0], match[0]), code)
        return "\n".join([*self.imports, renamed.rstrip()])


def draw_style(rng: Random, code: str) -> Style:
    names = {name: spin(rng, choices) for name, choices in NAMES.items()}
    if names["it"] == "_" and "%" in code:
        names["it"] = "step"
    names["xb"], names["yb"] = spin(rng, "{xb yb|xb yb|bx by|inputs truth|x_batch y_batch|xs ys}").split()
    layers = "{body head|encoder head|backbone classifier|fc1 fc2|first second|features fc|l1 l2}"
    names["body"], names["head"] = spin(rng, layers).split()
    imports = ["import torch", spin(rng, "{from torch import nn|from torch import nn|import torch.nn as nn}")]
    if rng.random() < 0.12:
        imports.pop()
        names["nn"] = "torch.nn"
    if "F." in code and rng.random() < 0.6:
        imports.append(spin(rng, "{import torch.nn.functional as F|from torch.nn import functional as F}"))
    else:
        names["F"] = names.get("nn", "nn") + ".functional"
    if "optim." not in code or rng.random() < 0.65:
        names["optim"] = "torch.optim"
    elif "from torch import nn" in imports:
        imports[1] += ", optim"
    else:
        imports.append(spin(rng, "{import torch.optim as optim|from torch import optim}"))
    if "DataLoader" in code:
        imports.append("from torch.utils.data import DataLoader, TensorDataset")
    return Style(imports, names)
