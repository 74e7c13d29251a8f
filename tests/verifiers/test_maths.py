import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.errors import EtudeError
from etude.verifiers.forms import is_elementary
from etude.verifiers.maths import is_correct
from etude.verifiers.symbolic import holds

# gold ¦ answers that are right ¦ answers that are wrong, each list parted by " ; "
CASES = r"""
18 ¦ 18.0 ; x = 18 ; \$18 ; 18^\circ ; 18 \text{ cm}^2 ; 18 cm ; 18 apples ; \text{18} ; 9+9=18 ; 2(9)=18 ; 3\binom{4}{2} = 2\cdot3^2 = 18 ; She has 18 left. ; 18_{10} ; \sqrt{324}=18 ¦ 18\% ; 1+1=18 ; 18=19 ; 9(9) ; 9 9 ; 18, 19 ; 18, 18 ; \pm 18 ; 18x ; 18i ; 18\mathrm{i} ; 18_9 ; 18 \text{ or more} ; 18 \text{ million} ; x > 18 ; x \ne 18 ; x \approx 18 ; 18.0000001 ; 18+10^{-300} ; 18! ; (18, 1) ; not 18 ; 18 \text{ or } 19 ; 18' ; 1800 ; sqrt(18) ; log 18
\frac{1}{3} ¦ 1/3 ; \frac13 ; \tfrac 1 3 ; \frac26 ; 3^{-1} ; 3^-1 ; 0.\overline{3} ; \frac13 \approx 0.33 ; 1:3 ¦ 0.333333 ; 0.33333333333333333333333333 ; 3 ; -\frac13 ; \frac{1}{0}
\frac{3}{4} ¦ 0.75 ; .750 ; 75\% ¦ 75 ; 0.7500001
25\% ¦ 25 ; 25% ; 0.25 ; \frac14 ¦ 0.25\% ; 2500\% ; 2.5
.0000672 ¦ 6.72 \times 10^{-5} ; 6.72e-5 ¦ 0.000067 ; 0
2^{-98} ¦ \frac{1}{2^{98}} ; 4^{-49} ¦ 2^{-99} ; 0
1\frac{4}{5} ¦ \frac95 ; 1.8 ; 1 4/5 ¦ \frac45
-2\frac12 ¦ -\frac{5}{2} ¦ -1.5
0 ¦ -0 ; \sin \pi = 0 ; (1+\sqrt2)^2-3-2\sqrt2 = 0 ¦ 10^{-500} ; e^{-1000} ; \emptyset
10,\!080 ¦ 10080 ; 10,080 ; 10{,}080 ¦ 10.08 ; 10, 80
58,500 ¦ 58500 ¦ 500, 58 ; 58
\$32,\!348 ¦ 32348 ; \$32,348.00 ¦ 32
\frac{20000}{\pi} ¦ \frac{20,000}{\pi} ; 20000/pi ¦ 6366.2
100, 200 ¦ 200,100 ¦ 100200
4\pi ¦ 4 pi ; 4π ; \pi \cdot 4 ; 4\pi \text{ square units} ¦ 12.56 ; 12.566370614359172953850573533118011536788677597500423283899778 ; 4
11\sqrt2 ¦ 11\sqrt{2} ; 11*sqrt(2) ; 11√2 ; \frac{22}{\sqrt2} ¦ 15.556349 ; 11\sqrt3
\frac{\sqrt{3}}{3} ¦ \frac{1}{\sqrt3} ; \tan 30^\circ = \frac{1}{\sqrt3} ; \frac{\sqrt3}3 ¦ \sqrt3
1+\sqrt2 ¦ \sqrt{3+2\sqrt2} ¦ 1+\sqrt{2+10^{-100}}
\frac{\pi}{4} ¦ \arctan\frac12+\arctan\frac13 = \frac14\pi ¦ 45
-2 + 7i ¦ 7i-2 ; i(7+2i) ¦ -2-7i ; 5
(a+5)(b+2) ¦ ab+2a+5b+10 ¦ (a+2)(b+5)
x^3+3x-6 ¦ -6+3x+x^{3} ; f(x) = x**3 + 3*x - 6 ¦ y^3+3y-6 ; x^3+3x+6
3R^2 ¦ R^2 \cdot 3 ¦ 3r^2 ; 3
|x| ¦ \sqrt{x^2} ¦ x
\cot x ¦ \frac{\cos x}{\sin x} ; cot(x) ¦ \tan x
\log_2 9 ¦ 2\log_2 3 ; \frac{\ln 9}{\ln 2} ¦ \log_9 2
-\sqrt[3]{2} ¦ \sqrt[3]{-2} ¦ \sqrt[3]2
2\ln x ¦ \ln(x^2) ¦ 2\log x
abc ¦ cba ; a \cdot bc ¦ ab
ad-bc ¦ da-cb ¦ bc-ad
\frac{270}7\text{ degrees} ¦ 270/7 ; \frac{270}{7}^\circ ¦ 38.57
864 \mbox{ inches}^2 ¦ 864 ; 864 \text{ square inches} ; 864\,\text{in}^2 ¦ 864^2
90^\circ ¦ 90 ; 90° ; 90^{\circ} ; 90 \text{ degrees} ; \theta = 90 ¦ 270
52_8 ¦ 52 ; 52_{8} ; 52_{\text{8}} ¦ 52_{10} ; 52_9 ; 42 ; 53_8
\text{east} ¦ East ; \textbf{EAST} ; \text{East.} ¦ seat ; west ; east or west ; \text{north-east}
\text{Evelyn} ¦ evelyn ¦ Evelyn, Carla
\text{(C)} ¦ C ; (C) ; \textbf{(C)} ¦ B ; C, D ; \text{(C) or (D)}
\text{no solution} ¦ No solution ¦ solution
4:30 \text{ p.m.} ¦ 4:30 PM ¦ 4:30 \text{ a.m.}
1,1,2 ¦ 2,1,1 ¦ 1,2 ; 1,2,2
1,-2 ¦ -2, 1 ; -2, 1, -2 ; \{1, -2\} ; 1 \text{ and } -2 ; x = 1 \text{ or } x = -2 ; x_1=-2, x_2=1 ; x \in \{-2, 1\} ¦ 1 ; 1, -2, 3 ; 1, 1 ; (1, -2) ; -1, 2
1 \pm \sqrt{19} ¦ 1-\sqrt{19}, 1+\sqrt{19} ; x = \frac{2 \pm \sqrt{76}}{2} ¦ 1+\sqrt{19} ; -1\pm\sqrt{19}
\{1\pm\sqrt{5},-2\} ¦ -2, 1-\sqrt5, \sqrt5+1 ; \left\{-2, 1 \pm \sqrt5\right\} ¦ 1\pm\sqrt5
\left( 3, \frac{\pi}{2} \right) ¦ (3,\pi/2) ; (r, \theta) = (3, \pi/2) ; r = 3, \theta = \frac\pi2 ¦ (\pi/2, 3) ; [3, \pi/2] ; (3, 1.57) ; (3, \pi/2, 0) ; \{3, \pi/2\}
no ¦ No ; \text{no} ¦ on ; n \cdot o
act ¦ ACT ¦ cat
ABC ¦ abc ¦ CBA
2024-01-05 ¦ \text{2024-01-05} ¦ 2024-05-01 ; 2018
1990-1995 ¦ 1990 - 1995 ¦ -5 ; 1991-1996
12/3/2024 ¦ \text{12/3/2024} ¦ 8/2/2024 ; \frac{1}{506}
5 June ¦ 5 june ¦ 5 July ; 5
B12 ¦ b12 ¦ 12B
(1,200) ¦ (1, 200) ¦ 1200
(1,2),(3,4) ¦ (3,4), (1,2) ¦ (2,1),(3,4) ; (1,2)
(3,4] ¦ \left(3, 4\right] ; 3 < x \le 4 ; 4 \geq \lambda > 3 ; \lambda \in (3,4] ¦ [3,4] ; (3,4) ; [3,4) ; 3 \le x \le 4
x \in [-2,7] ¦ [-2, 7] ; -2 \leq x \leq 7 ; \{x \mid -2 \le x \le 7\} ; \{x \in \mathbb{R} : -2 \le x \le 7\} ; x \ge -2 \text{ and } x \le 7 ; x \le 7 \text{ and } x \ge -2 ¦ (-2,7) ; x > -2 \text{ and } x \le 7 ; x \ge -2 \text{ or } x \le 7
(5,\infty) ¦ (5, +\infty) ; x > 5 ; 5 < x ; (5, ∞) ¦ [5,\infty) ; x < 5 ; x \ge 5 ; (5,-\infty) ; 5
(-\infty, 2) \cup (3, \infty) ¦ (3,\infty)\cup(-\infty,2) ; x < 2 \text{ or } x > 3 ¦ (-\infty,2) ; (-\infty,2]\cup(3,\infty) ; (-\infty, 2) \cap (3, \infty) ; x < 2 \text{ and } x > 3
a+b<1 ¦ 1>b+a ; 2a+2b<2 ¦ a+b>1 ; a+b\le1
x=5 ¦ 5 ; x = \frac{10}{2} ¦ y=5 ; x=-5
y = 2x + 3 ¦ 3+2x ; y-2x=3 ; f(x)=2x+3 ¦ x = 2y+3 ; y = 2x ; 0=0
5x - 7y + 11z + 4 = 0 ¦ 5x-7y+11z=-4 ; -10x+14y-22z-8=0 ¦ 0 ; 5x-7y+11z=4 ; 1=1 ; 5x - 7y + 11z + 4
x=1, y=2 ¦ y=2, x=1 ; (1, 2) ¦ x=2, y=1 ; (2, 1)
\begin{pmatrix} -1/3 \\ 2/3 \end{pmatrix} ¦ \begin{bmatrix}-\frac13\\[2pt]\frac23\\\end{bmatrix} ; \frac13\begin{pmatrix}-1\\2\end{pmatrix} ; (-1/3, 2/3) ; \mathbf{v} = \left(\begin{array}{c}-1/3\\2/3\end{array}\right) ¦ \begin{pmatrix}2/3\\-1/3\end{pmatrix} ; \begin{pmatrix}-0.333\\0.667\end{pmatrix}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ¦ \begin{bmatrix}1&2\\3&4.0\end{bmatrix} ¦ \begin{pmatrix}1&3\\2&4\end{pmatrix} ; (1,2,3,4) ; \begin{vmatrix}1&2\\3&4\end{vmatrix}
"""  # noqa: E501


def boxed(answer):
    return rf"<answer>\boxed{{{answer}}}</answer>"


@pytest.mark.parametrize("case", CASES.strip().splitlines(), ids=lambda case: case.partition(" ¦ ")[0])
def test_equality_is_exact_and_ignores_dress(case):
    gold, right, wrong = case.split(" ¦ ")
    rejected = [answer for answer in [gold, *right.split(" ; ")] if not is_correct(boxed(answer), gold)]
    accepted = [answer for answer in wrong.split(" ; ") if is_correct(boxed(answer), gold)]
    assert (rejected, accepted) == ([], [])


# question ¦ gold ¦ results that were worked out ¦ answers of the same value that leave the work undone
WORK = r"""
What is 17 * 23? ¦ 391 ¦ 17 * 23 = 391 ; 391.0 ¦ 17 * 23 ; 23(17) ; 340+51 ; 17 \times 23 = 23 \times 17 ; x = 17 * 23 ; 1\cdot17\cdot23
Compute C(10,3). ¦ 120 ¦ \binom{10}{3}=120 ¦ \binom{10}{3} ; {10 \choose 3} ; \frac{10!}{3!7!} ; 5!
Find the greatest common divisor of 12 and 18. ¦ 6 ¦ 6 ¦ \gcd(12,18) ; \sqrt{36} ; |-6| ; \lfloor 6.5 \rfloor ; \max(6,1) ; \log_2 64 ; \sum_{k=1}^{3} k ; \frac{6\pi}{\pi} ; \frac{\sqrt{72}}{\sqrt2} ; 6+x-x
What is two to the tenth? ¦ 1024 ¦ 1.024 \times 10^3 ¦ 2^{10} ; 32^2
What is 10^6? ¦ 1000000 ¦ 1,000,000 ¦ 10^6
How many millimetres make a kilometre? ¦ 1000000 ¦ 10^6 ¦ 1000 \cdot 1000
Share 100 + 44 plums among 12. ¦ 12 ¦ 144/12 = 12 ¦ 144/12 ; \frac{100+44}{12} ; 144:12 ; 144/12 plums each
What is 10 divided by 4? ¦ 2.5 ¦ 5/2 ; 2\frac12 ¦ 10/4 ; 10 \div 4
What is 5/2? ¦ 2.5 ¦ 5/2 ¦ 2+\frac12
Write $\frac{5}{2}$ as a decimal. ¦ 2.5 ¦ 2.50 ¦ 5/2
Two dice are thrown. How likely is a double? ¦ \frac16 ¦ \frac{6}{36} ; 0.1\overline{6} ¦ 6 \cdot \frac16 \cdot \frac16 ; 1-\frac56 ; \frac{1/2}{3}
How long is the diagonal of a square of side 11? ¦ 11\sqrt2 ¦ \sqrt{242} ; \frac{22}{\sqrt2} ¦ \sqrt{11^2+11^2} ; 5\sqrt2+6\sqrt2 ; \sqrt{11}\sqrt{22}
Simplify $\sqrt{242}$. ¦ 11\sqrt2 ¦ \sqrt2 \cdot 11 ¦ \sqrt{242} ; sqrt(242)
Find the area of a disc of radius 3. ¦ 9\pi ¦ \pi \cdot 9 ¦ \pi \cdot 3^2 ; 3 \cdot 3\pi
Find the sine of 60 degrees. ¦ \frac{\sqrt3}{2} ¦ \frac12\sqrt3 ; \sqrt{3/4} ; 0.5\sqrt3 ; \frac{3}{2\sqrt3} ¦ \sin 60^\circ ; \cos\frac{\pi}{6}
Expand (x+1)^2. ¦ x^2+2x+1 ¦ 1+2x+x^2 ¦ (x+1)^2 ; (1+x)(x+1) ; x^2+x+x+1 ; x(x+2)+1 ; x \cdot x+2x+1
Expand (x+1)^2. ¦ y = x^2+2x+1 ¦ 1+2x+x^2 = y ¦ y = (1+x)(x+1)
Factor ab+5b+2a+10. ¦ (a+5)(b+2) ¦ (2+b)(a+5) ¦ ab+2a+5b+10 ; 1(ab+2a+5b+10) ; a(b+2)+5(b+2)
Factor x^4-1 completely. ¦ (x-1)(x+1)(x^2+1) ¦ (x^2+1)(x+1)(x-1) ¦ (x^2-1)(x^2+1)
What is x+1 times itself? ¦ x^2+2x+1 ¦ 1+2x+x^2 ¦ (x+1)(1+x)
Find the monic quadratic with roots 1 and 2. ¦ x^2-3x+2 ¦ (x-1)(x-2) ¦ x^2-x-2x+2
Find the next even number after 2k. ¦ 2k+2 ¦ 2(k+1) ¦ 2k+1+1
Simplify (1+x)^2/(1+x). ¦ x+1 ¦ 1+x ¦ \frac{x^2+2x+1}{x+1}
Multiply x^2 by x^3. ¦ x^5 ¦ x^{5} ¦ x^3 x^2 ; x^{2+3} ; \frac{x^6}{x}
Multiply 1+i by 2+3i. ¦ -1+5i ¦ 5i-1 ¦ (2+3i)(1+i) ; 2+5i+3i^2 ; (1+2i)+(3i-2) ; -1+5i^5
Give the prime factorization of 360. ¦ 2^3 \cdot 3^2 \cdot 5 ¦ 5 \times 3^2 \times 2^3 ¦ 360
Solve 2x+3=13. ¦ x=5 ¦ 5 = x ; x = 10/2 = 5 ¦ 2x+3=13 ; 2x=10 ; x = \frac{13-3}{2}
Solve y-2x=3 for y. ¦ y=2x+3 ¦ y=3+2x ¦ y-2x=3
Add (1,2) and (3,4). ¦ (4,6) ¦ (4, 6) ¦ (1+3,2+4)
"""  # noqa: E501


@pytest.mark.parametrize("case", WORK.strip().splitlines(), ids=lambda case: case.partition(" ¦ ")[0])
def test_an_answer_is_worked_out_as_far_as_the_gold(case):
    question, gold, right, wrong = case.split(" ¦ ")
    rejected = [answer for answer in [gold, *right.split(" ; ")] if not is_correct(boxed(answer), gold, question)]
    accepted = [answer for answer in wrong.split(" ; ") if is_correct(boxed(answer), gold, question)]
    assert (rejected, accepted) == ([], [])


def test_letters_are_a_product_where_the_question_names_them():
    assert is_correct(boxed("hb"), "bh", "Find the area of a parallelogram of base $b$ and height $h$.")
    assert not is_correct(boxed("ih"), "hi", "How does one greet a friend?")


@given(st.lists(st.sampled_from([*"12xy+-*/^(){} ", "0.5", r"\pi ", r"\sqrt", r"\frac{x}{2}", "^{2}"]), max_size=7))
def test_what_is_not_parsed_on_loading_can_be_parsed_later(pieces):
    if is_elementary(value := "".join(pieces)):
        assert holds("readable", value, "")


def test_the_question_can_put_a_percent_sign_or_a_base_in_place():
    assert is_correct(boxed(r"18\%"), "18", "What percent of the class is absent?")
    assert is_correct(boxed("52_8"), "52", "Give the product in base $8$.")


@pytest.mark.parametrize("gold", ["", r"\frac{1}{", r"3 + \times", "(1,,2)"])
@pytest.mark.parametrize("completion", ["", boxed("1")])
def test_an_unreadable_gold_is_an_error_whatever_the_answer(gold, completion):
    with pytest.raises(EtudeError, match="cannot be read"):
        is_correct(completion, gold)


def test_a_tower_of_powers_is_wrong_and_the_next_answer_is_judged():
    with ThreadPoolExecutor(1) as thread:
        verdicts = thread.map(is_correct, [boxed("9^{9^{9^{9}}}"), boxed(r"\sqrt{49}=7")], "77")
        assert list(verdicts) == [False, True]


@pytest.mark.parametrize("answer", ["(" * 900 + "1" + ")" * 900, r"\pm" * 300 + "1", "1+" * 4000 + "1"], ids=len)
def test_answers_past_the_limits_are_wrong(answer):
    assert not is_correct(boxed(answer), "1")


def test_sympy_stays_out_of_the_callers_process():
    script = (
        "import sys; from etude.verifiers.maths import equal;"
        "assert equal('1+x', 'x+1') and not {'sympy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@given(st.lists(st.sampled_from([*"1x(){}[],=<^_:&-%", r"\pm", r"\frac", r"\text{", r"\\", r"\{", " or "]), max_size=9))
def test_no_answer_breaks_the_verifier(pieces):
    assert not is_correct(f"<answer>{''.join(pieces)}</answer>", r"\sqrt{7}")
