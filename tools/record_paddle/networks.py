"""Tiny networks like PaddleOCR's direction classifier, SVTR recogniser and DB detector, and a speech model."""

import paddle
import paddle.nn.functional as F
from paddle import nn


def block(inputs, outputs, kernel, activation, **keywords):
    convolution = nn.Conv2D(inputs, outputs, kernel, padding=kernel // 2, bias_attr=False, **keywords)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), activation)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = block(3, 4, 3, nn.Hardswish()), block(4, 4, 5, nn.ReLU(), groups=4, stride=(2, 1))
        self.squeeze, self.excite, self.head = nn.Conv2D(4, 2, 1), nn.Conv2D(2, 4, 1), nn.Linear(4, 2)

    def forward(self, x):
        x = self.depthwise(self.stem(x))
        x = x * F.hardsigmoid(self.excite(F.relu(self.squeeze(F.adaptive_avg_pool2d(x, 1)))), 0.2, 0.5)
        x = F.adaptive_avg_pool2d(F.max_pool2d(x, 2), 1)
        return F.softmax(self.head(paddle.reshape(x, [x.shape[0], x.shape[1]])), 1)


class Recogniser(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = block(3, 4, 3, nn.Swish(), stride=(2, 1)), nn.LayerNorm(4)
        self.qkv, self.dropout, self.head = nn.Linear(4, 12), nn.Dropout(0.1), nn.Linear(8, 5)

    def forward(self, x):
        x = F.avg_pool2d(self.stem(x), [4, 2])
        tokens = x.flatten(2).transpose([0, 2, 1])
        qkv = self.qkv(self.norm(tokens)).reshape([0, -1, 3, 2, 2]).transpose([2, 0, 3, 1, 4])
        attention = self.dropout(F.softmax((qkv[0] * 2**-0.5).matmul(qkv[1].transpose([0, 1, 3, 2]))))
        tokens = tokens + F.gelu(attention.matmul(qkv[2]).transpose([0, 2, 1, 3]).reshape([0, -1, 4]))
        mixed = tokens.reshape([0, 1, paddle.shape(x)[3], 4]).transpose([0, 3, 1, 2])
        return F.softmax(self.head(paddle.concat([x, mixed], 1).squeeze(2).transpose([0, 2, 1])), 2)


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = block(3, 2, 3, nn.ReLU6(), stride=2), block(2, 2, 3, nn.ReLU(), stride=2)
        self.head = nn.Conv2DTranspose(2, 1, 2, stride=2)

    def forward(self, x):
        fine = self.fine(x)
        return F.sigmoid(self.head(fine + F.upsample(self.coarse(fine), scale_factor=2, align_mode=1)))


class Speech(nn.Layer):
    def __init__(self):
        super().__init__()
        self.subsample, self.recurrent = nn.Conv2D(1, 2, 3, 2), nn.GRU(4, 2, 2, "bidirect")
        self.encoder, self.head = nn.TransformerEncoderLayer(4, 2, 4), nn.Linear(4, 3)
        self.register_buffer("gain", paddle.linspace(0.5, 2, 5), persistable=False)

    def forward(self, x):
        x = F.relu(self.subsample((x * self.gain).unsqueeze(1)))
        rows, steps = paddle.shape(x)[0], paddle.shape(x)[2]
        lengths = paddle.full([rows], 1, "int64") * ((steps + 1) // 2).astype("int64")
        y, _ = self.recurrent(x.transpose([0, 2, 1, 3]).reshape([rows, steps, 4]), None, lengths)
        return F.log_softmax(self.head(F.glu(paddle.concat([self.encoder(y), y], -1))))
